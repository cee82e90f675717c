"""Making the copies, in as few kernel launches as possible."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._torch.cuda import current_device, empty_on_current_device
from thunder_amp._torch.plain import are_plain, likeness_test
from thunder_amp._torch.storage import copy_each, copy_each_on_cuda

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


class _RepeatedCasts(NamedTuple):
    are_alike: Callable[..., bool]
    device: int
    layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # of the copies
    buckets: list[slice]


class Caster:
    """`cast_together` for one line of a trace. While its CUDA sources stay alike, no Python looks at them."""

    def __init__(self, dtypes: Sequence[torch.dtype], is_pooled: bool = False) -> None:
        self._dtypes, self._pooled = dtypes, range(len(dtypes) if is_pooled else 0)
        self._plan: _RepeatedCasts | None = None

    def __call__(self, *sources: Tensor) -> list[Tensor]:
        plan = self._plan
        if plan is not None and plan.are_alike(*sources) and current_device() == plan.device:
            copies = list(itertools.starmap(empty_on_current_device, plan.layouts))
            for bucket in plan.buckets:
                copy_each_on_cuda(copies[bucket], sources[bucket])
            return copies
        copies = cast_together(list(zip(sources, self._dtypes, strict=True)), self._pooled)
        if sources and sources[0].is_cuda:
            self._plan = _plan_for(sources, copies)
        return copies


def _plan_for(sources: Sequence[Tensor], copies: Sequence[Tensor]) -> _RepeatedCasts | None:
    """None unless they are one group of ordinary tensors."""
    pairs = list(zip(copies, sources, strict=True))
    if torch.is_inference_mode_enabled() or not are_plain(sources) or any(type(x) is not Tensor for x in copies):
        return None
    if len({(source.device, source.dtype, copy.dtype) for copy, source in pairs}) > 1:
        return None
    if any(copy.dtype is source.dtype or copy.stride() != source.stride() for copy, source in pairs):
        return None
    ends = list(itertools.accumulate(map(len, _buckets(pairs))))
    layouts = [(tuple(copy.shape), copy.stride(), copy.dtype) for copy in copies]
    return _RepeatedCasts(likeness_test(sources), sources[0].get_device(), layouts, list(map(slice, [0, *ends], ends)))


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
