"""What only a CUDA build of torch has."""

from collections.abc import Callable

import torch


def raw_stream_getter() -> Callable[[int], int]:
    """Gives the handle of a device's current stream, without making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream
