"""A stretch of code that runs eagerly, from one call of a function or a module down to the modules that it calls."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from thunder_amp._capture import autocast_devices, is_overridable
from thunder_amp._eager.detours import detoured, this_thread
from thunder_amp._eager.overriding import call_overridden, modules_in
from thunder_amp._paths import ModulePaths
from thunder_amp._policy import ModuleStack, Policy, resolve
from thunder_amp._torch.frames import is_compiling_disabled, outward, recomputations
from thunder_amp._torch.modes import without_function_mode
from thunder_amp._torch.modules import call_in_hooks, plain_call_of

# Takes the stretch that the module's own code would be, the module, whether to leave its hooks out, and its arguments.
CallPart = Callable[["Stretch", torch.nn.Module, bool, tuple[Any, ...], dict[str, Any]], Any]


@dataclass(eq=False)
class Stretch(TorchFunctionMode):
    """It is entered as a function mode only if there is a Policy to follow."""

    paths: ModulePaths
    policy: Policy | None
    modules: ModuleStack  # those that it lies in
    parts: Sequence[torch.nn.Module] = ()  # the modules whose calls go to `call_part`
    call_part: CallPart | None = None

    @property
    def has_policy(self) -> bool:
        return bool(self.policy or self.paths.policies)

    def start(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn` from outside any stretch."""
        with detoured(self.parts):
            result = self.run(fn, args, kwargs)
        return self._drive(result) if inspect.isgeneratorfunction(fn) else result

    def _drive(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A generator's code runs later, a step at a time."""
        step: Callable[[Any], Any] = generator.send
        given: Any = None
        while True:
            try:
                item = self.start(step, given)
            except StopIteration as stop:
                return stop.value
            try:
                step, given = generator.send, (yield item)
            except BaseException as error:
                step, given = generator.throw, error

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = this_thread.handler
        try:
            this_thread.handler = self._call_module
            with self if self.has_policy else contextlib.nullcontext():
                return fn(*args, **kwargs)
        finally:
            this_thread.handler = outer

    def _frames(self) -> list[FrameType]:
        """Those of this stretch, innermost first."""
        frames = list(outward(sys._getframe(2), until=_RUN))
        self._follow_into_recomputations(frames)
        return frames

    def _follow_into_recomputations(self, frames: list[FrameType]) -> None:
        """A checkpoint runs its function again in the backward, where it must do exactly what it does now."""
        for index, holder, name in recomputations(frames):
            if type(recompute := getattr(holder, name)) is not _Recomputation:
                outside = frames[index:]
                call_part = None if is_compiling_disabled(outside) else self.call_part
                again = replace(self, modules=self._modules(outside), call_part=call_part)
                setattr(holder, name, _Recomputation(again.start, recompute))

    def _modules(self, frames: list[FrameType]) -> ModuleStack:
        return modules_in(frames, self.paths, self.modules, learn=True) if self.has_policy else self.modules

    def _call_module(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frames = self._frames()
        if self.call_part is None or module not in self.paths or is_compiling_disabled(frames):
            return plain_call_of(module)(*args, **kwargs)
        outer = self._modules(frames)
        path = self.paths.of(module, outer[-1][0] if outer else "")
        inner = Stretch(self.paths, self.policy, [*outer, (path, type(module))], self.parts, self.call_part)
        return self._leave(self.call_part, inner, module, False, args, kwargs)

    def run_hooks(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run only the forward hooks of this stretch's own module, and hand its `forward` to `call_part`."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._leave(self.call_part, self, module, True, args, kwargs)

        return self.run(call_in_hooks, (module, forward, *args), kwargs)

    def _leave(self, fn: Any, *args: Any) -> Any:
        try:
            this_thread.handler = None
            with without_function_mode(self):
                return fn(*args)
        finally:
            this_thread.handler = self._call_module

    def __torch_function__(self, fn: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_overridable(fn, kwargs) or not (devices := autocast_devices((args, kwargs))):
            return fn(*args, **kwargs)
        override = resolve(self.policy, fn, self._modules(self._frames()), self.paths)
        return call_overridden(fn, args, kwargs, override, devices) if override else fn(*args, **kwargs)


class _Recomputation(functools.partial[Any]):
    """A checkpoint's function that has been put into its stretch."""


_RUN = Stretch.run.__code__
