"""Torch's process-wide settings: the function's writes are made while tracing, and replayed."""

import contextlib
import functools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda

from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import home, within
from thunder_amp._torch.flags import (
    Flags,
    devices_affected,
    is_script_optimized,
    read_flags,
    set_script_optimized,
    write_flags,
)

_SETTERS: dict[Callable[[], Any], Callable[..., Any]] = {
    torch.get_float32_matmul_precision: torch.set_float32_matmul_precision,
    torch.are_deterministic_algorithms_enabled: torch.use_deterministic_algorithms,
    is_script_optimized: set_script_optimized,
    cuda.flash_sdp_enabled: cuda.enable_flash_sdp,
    cuda.mem_efficient_sdp_enabled: cuda.enable_mem_efficient_sdp,
    cuda.math_sdp_enabled: cuda.enable_math_sdp,
    cuda.cudnn_sdp_enabled: cuda.enable_cudnn_sdp,
}
_WRITES_FLAGS = re.compile(r"(set_)?flags|allow_\w+")


class Settings:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._before = machine, read_flags()
        self._has_written_natively = False

    def table(self) -> dict[Any, Lookaside]:
        table: dict[Any, Lookaside] = {}
        for getter, setter in _SETTERS.items():
            with contextlib.suppress(RuntimeError):  # torch gives no precision once its two APIs for it are mixed
                table[setter] = functools.partial(self._write, setter, getter())
        return table

    def _write(self, setter: Callable[..., Any], before: Any, /, *args: Any, **kwargs: Any) -> None:
        self._machine.effects.call(setter, args, kwargs, undo=lambda: setter(before))

    def notice(self, fn: Any) -> None:
        """Of each call that the function makes."""
        is_backends = type(fn) is types.FunctionType and within(home(fn), ("torch.backends",))
        if fn is torch.autograd.set_detect_anomaly or (is_backends and _WRITES_FLAGS.fullmatch(fn.__name__)):
            self._has_written_natively = True

    def _has_written(self) -> bool:
        """Else a change is another thread's."""
        return self._has_written_natively or any(map(_writes_flags, self._machine.effects.log))

    def own_flags(self, device_types: set[str]) -> Flags | None:
        """The flags as the function has set them, if ops on these devices would run otherwise with the caller's."""
        now = read_flags()
        affected = devices_affected(self._before, now)
        matters = affected & device_types if device_types else affected  # a factory has no tensor to tell its device
        return now if matters and self._has_written() else None

    def end_forward(self) -> None:
        """A function that writes flags is traced for those that it finds, and leaves them as it does now."""
        if self._has_written():
            self._machine.questions.ask(read_flags, (), {})
            if (now := read_flags()) != self._before:
                self._machine.effects.record(Effect(write_flags, (now,)))

    def restore(self) -> None:
        if self._has_written():
            write_flags(self._before)


def _writes_flags(effect: Effect) -> bool:
    if effect.fn in (torch.set_float32_matmul_precision, torch.use_deterministic_algorithms):
        return True
    return bool(effect.args) and within(type(effect.args[0]).__module__, ("torch.backends",))
