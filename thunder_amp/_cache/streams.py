"""CUDA streams and graph capture."""

import functools

import torch
from torch import Tensor

from thunder_amp._torch.cuda import raw_stream_getter

from .contents import Unchanged
from .records import Copy


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def new_copy(tensor: Tensor, nbytes: int) -> Copy:
    """A copy that the current stream has just been told to fill."""
    return Copy(tensor, nbytes, [torch.cuda.current_stream(tensor.device)] if tensor.is_cuda else [])


def adopt(copy: Copy) -> Unchanged:
    """Make a CUDA copy safe on the current stream, and return a test that this stream is still current."""
    stream = torch.cuda.current_stream(copy.tensor.device)
    if stream not in copy.streams:
        stream.wait_stream(copy.streams[0])
        copy.tensor.record_stream(stream)
        copy.streams.append(stream)
    return _is_current(stream.device_index, stream.cuda_stream)


@functools.lru_cache(maxsize=256)
def _is_current(device: int, raw: int) -> Unchanged:
    current = raw_stream_getter()
    return lambda _: current(device) == raw
