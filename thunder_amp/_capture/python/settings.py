"""Lookasides for torch's process-wide settings: the function's writes are made while tracing, and replayed."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda

from thunder_amp._capture.python.machine import Machine

_SETTERS: dict[Callable[[], Any], Callable[..., Any]] = {
    torch.get_float32_matmul_precision: torch.set_float32_matmul_precision,
    torch.are_deterministic_algorithms_enabled: torch.use_deterministic_algorithms,
    cuda.flash_sdp_enabled: cuda.enable_flash_sdp,
    cuda.mem_efficient_sdp_enabled: cuda.enable_mem_efficient_sdp,
    cuda.math_sdp_enabled: cuda.enable_math_sdp,
    cuda.cudnn_sdp_enabled: cuda.enable_cudnn_sdp,
}


def lookasides(machine: Machine) -> dict[Any, Callable[..., Any]]:
    def write(setter: Callable[..., Any], before: Any, /, *args: Any, **kwargs: Any) -> None:
        machine.effects.call(setter, args, kwargs, undo=lambda: setter(before))

    table: dict[Any, Callable[..., Any]] = {}
    for getter, setter in _SETTERS.items():
        with contextlib.suppress(RuntimeError):  # torch gives no precision once two of its APIs for it have been mixed
            table[setter] = functools.partial(write, setter, getter())
    return table
