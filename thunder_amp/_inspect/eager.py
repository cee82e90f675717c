"""Eager execution that follows a Policy and knows, for each op of the forward and the backward, where it came from."""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from thunder_amp._capture import LIBRARIES, autocast_devices, call_name, within
from thunder_amp._eager import call_overridden, modules_in
from thunder_amp._ir import Site, tensors_in
from thunder_amp._paths import ModulePaths
from thunder_amp._policy import Override, Policy, resolve
from thunder_amp._torch.autograd import next_node_number, number_of, running_node
from thunder_amp._torch.dispatch import through_autograd
from thunder_amp._torch.frames import outward

_FLOAT32 = Override(torch.float32, "", True)


def _is_in_model(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") != "thunder_amp._inspect.subject"


class Eager(TorchFunctionMode):
    """With `float32`, every op computes in float32, whatever regions the model opens."""

    def __init__(self, paths: ModulePaths, policy: Policy | None, float32: bool = False) -> None:
        super().__init__()
        self.paths, self.policy, self.float32 = paths, policy, float32
        self.in_backward = False
        self._current: Site | None = None
        self._last = Site(module="")
        self._nodes: dict[int, tuple[Site, list[tuple[str, type]]]] = {}  # by the autograd node's number
        self._next_node = next_node_number()

    def site(self) -> Site:
        """That of the op that is running."""
        return self._current or self._of_node()[0]

    def _of_node(self) -> tuple[Site, list[tuple[str, type]]]:
        node = running_node()
        return self._nodes.get(-1 if node is None else number_of(node), (self._last, []))

    def _modules(self, frames: list[FrameType]) -> list[tuple[str, type]]:
        stack = modules_in(frames, self.paths, learn=not self.in_backward)
        if not self.in_backward:
            return stack
        # A recomputation or a custom backward runs without the frames of the modules around it.
        around = self._of_node()[1]
        inside = stack[0][0] if stack else None
        return [(p, kind) for p, kind in around if inside is None or not p or inside.startswith(f"{p}.")] + stack

    def __torch_function__(self, fn: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = call_name(fn)
        if getattr(fn, "__name__", "") == "__get__" or name in ("backward", "grad"):
            return fn(*args, **kwargs)
        frames = list(itertools.takewhile(_is_in_model, outward(sys._getframe(1))))
        modules = self._modules(frames)
        site = Site(name, module=modules[-1][0] if modules else "")
        for packages in (LIBRARIES, ("thunder_amp",)):
            if users := [frame for frame in frames if not within(frame.f_globals.get("__name__", ""), packages)]:
                site = replace(site, filename=users[0].f_code.co_filename, line=users[0].f_lineno)
                break
        self._current = self._last = site
        try:
            return self._run(fn, args, kwargs, modules)
        finally:
            self._current = None
            # A custom Function's node is made just before its first call, and is counted with it.
            end = next_node_number()
            self._nodes.update(dict.fromkeys(range(self._next_node, end), (site, modules)))
            self._next_node = end

    def _run(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], modules: list[tuple[str, type]]) -> Any:
        override: Override | None = None
        if self.float32:
            override, devices = _FLOAT32, {x.device.type for x in tensors_in((args, kwargs))}
        elif devices := autocast_devices((args, kwargs)):
            override = resolve(self.policy, fn, modules, self.paths)
        # A composite op that a dispatch mode gets whole hides its writes, and its parts run without autocast.
        with through_autograd() if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            return call_overridden(fn, args, kwargs, override, devices)
