"""The flags of torch's backends. They hold for the whole process, and kernels read them as they run."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

Flags = tuple[Hashable, ...]

is_script_optimized, set_script_optimized = torch._C._get_graph_executor_optimize, torch._C._set_graph_executor_optimize


class _Flag(NamedTuple):
    read: Callable[[], Hashable]
    write: Callable[[Any], object]
    devices: tuple[str, ...]  # those on which a result depends on it


def _named(name: str, *devices: str) -> _Flag:
    getter, setter = getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")

    def read() -> Hashable:
        try:
            return getter()  # type: ignore[no-any-return]
        except RuntimeError:  # torch's older API for precision has no answer once the newer one was used
            return None

    return _Flag(read, lambda value: setter(*value) if type(value) is tuple else setter(value), devices)


def _precision(backend: str, op: str, *devices: str) -> _Flag:
    accessors = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    read, write = (functools.partial(accessor, backend, op) for accessor in accessors)
    return _Flag(read, write, devices)


# Writing one may change those that follow it.
_FLAGS = (
    _named("float32_matmul_precision"),
    _named("cudnn_allow_tf32"),
    _precision("generic", "all"),
    *(_precision("cuda", op, "cuda") for op in ("all", "matmul", "conv", "rnn")),
    *(_precision("mkldnn", op, "cpu") for op in ("matmul", "conv", "rnn")),
    _named("cublas_allow_bf16_reduced_precision_reduction", "cuda"),
    _named("cublas_allow_fp16_reduced_precision_reduction", "cuda"),
    _named("cublas_allow_fp16_accumulation", "cuda"),
    _named("cudnn_enabled", "cuda"),
    _named("cudnn_deterministic", "cuda"),
    _named("cudnn_benchmark"),
    _named("mkldnn_enabled", "cpu"),
    _named("mkldnn_deterministic", "cpu"),
    _named("nnpack_enabled", "cpu"),
    _named("math_sdp_allow_fp16_bf16_reduction"),
    _Flag(
        lambda: (torch._C._get_deterministic_algorithms(), torch._C._get_deterministic_algorithms_warn_only()),
        lambda value: torch._C._set_deterministic_algorithms(value[0], warn_only=value[1]),
        ("cpu", "cuda"),
    ),
    _Flag(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
        (),
    ),
)


def is_setter(fn: Callable[..., Any]) -> bool:
    """Whether it is one of the C functions that set a flag, grad mode or the like."""
    return getattr(fn, "__name__", "").startswith("_set_")


def read_flags() -> Flags:
    return tuple(flag.read() for flag in _FLAGS)


def write_flags(values: Flags) -> None:
    for flag, value in zip(_FLAGS, values, strict=True):
        if value is not None and flag.read() != value:
            flag.write(value)


def devices_affected(old: Flags, new: Flags) -> set[str]:
    changed = (flag for flag, before, now in zip(_FLAGS, old, new, strict=True) if before != now)
    return {device for flag in changed for device in flag.devices}


@contextlib.contextmanager
def under_flags(values: Flags) -> Iterator[None]:
    outer = read_flags()
    try:
        write_flags(values)
        yield
    finally:
        write_flags(outer)
