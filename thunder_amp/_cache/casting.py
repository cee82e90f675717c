"""Making the copies, in as few kernel launches as possible."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._torch.storage import copy_each

BUCKET_BYTES = 256 << 20


def ordinary_tensors() -> AbstractContextManager[object]:
    """Tensors made inside can be saved for a later backward, even when the caller is in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def cast_together(casts: Sequence[tuple[Tensor, torch.dtype]], pooled: Container[int] = ()) -> list[Tensor]:
    """`weight.detach().to(dtype)` for each pair. Those at the `pooled` positions lie in kept buffers."""
    copies = []
    groups: defaultdict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    with ordinary_tensors():
        for position, (weight, dtype) in enumerate(casts):
            source = weight.detach()
            if source.is_cuda and type(source) is Tensor and source.layout is torch.strided and source.dtype != dtype:
                # An allocation of its own is aligned for cuBLAS, and can be freed without its neighbours.
                copy = torch.empty_like(source, dtype=dtype)
                if copy.stride() == source.stride():
                    groups[source.device, source.dtype, dtype].append((copy, source))
                else:  # one such pair would send its whole bucket down foreach's one-by-one path
                    copy.copy_(source)
            elif position in pooled and _is_large_on_cpu(source, dtype):
                copy = _buffers.empty_like(source, dtype).copy_(source)
            elif _is_large_on_cpu(source, dtype):
                copy = _buffers.in_huge_pages(torch.empty_like(source, dtype=dtype)).copy_(source)
            else:
                copy = source.to(dtype)
            copies.append(copy)
        for group in groups.values():
            for bucket in _buckets(group):
                copy_each([copy for copy, _ in bucket], [source for _, source in bucket])
    return copies


def _is_large_on_cpu(source: Tensor, dtype: torch.dtype) -> bool:
    is_large = source.numel() * dtype.itemsize >= _buffers.LEAST_BYTES
    return is_large and source.is_cpu and type(source) is Tensor and source.layout is torch.strided


def _buckets(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    bucket: list[tuple[Tensor, Tensor]] = []
    size = 0
    for pair in pairs:
        if bucket and size + pair[0].nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(pair)
        size += pair[0].nbytes
    yield bucket
