"""The least time that a step could take on this machine: its products at full speed, or its weights read once."""

import timeit
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode
from workloads import Step

# Weights of more bytes than this come from memory each time, not from the CPU's cache.
CACHE_BYTES = 64 << 20


class Limits(NamedTuple):
    flops: float
    bytes_per_second: float

    def __str__(self) -> str:
        return f"{self.flops / 1e9:.0f} GFLOP/s, {self.bytes_per_second / 1e9:.0f} GB/s"


def _flops(dtype: torch.dtype) -> float:
    square, out = torch.randn(1024, 1024).to(dtype), torch.empty(1024, 1024, dtype=dtype)
    return 2 * 1024**3 / min(timeit.repeat(lambda: torch.mm(square, square, out=out), number=1, repeat=50))


def machine_limits(dtypes: Iterable[torch.dtype]) -> Limits:
    """Products count at the rate of the fastest of these dtypes. On some CPUs that is float32."""
    long = torch.ones(1 << 26)
    return Limits(max(map(_flops, dtypes)), long.nbytes / min(timeit.repeat(long.sum, number=1, repeat=20)))


def best_of(measured: Sequence[Limits]) -> Limits:
    return Limits(max(x.flops for x in measured), max(x.bytes_per_second for x in measured))


class Work(NamedTuple):
    flops: int
    bytes_read: int

    def least_seconds(self, limits: Limits) -> float:
        return max(self.flops / limits.flops, self.bytes_read / limits.bytes_per_second)


def work_of(step: Step) -> Work:
    """`step` must be eager's. Its flash attention is not counted."""
    calls: list[Any] = []
    with step.model.register_forward_hook(lambda *_: calls.append(None)), FlopCounterMode(display=False) as counter:
        step()
    weight_bytes = 2 * sum(weight.numel() for weight in step.model.parameters())
    read = weight_bytes * len(calls) if weight_bytes > CACHE_BYTES else 0
    return Work(counter.get_total_flops(), read)
