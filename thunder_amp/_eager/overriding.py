"""A Policy for real tensors. The modules are read off Python's stack, since hooks would be seen by other threads."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from thunder_amp._capture import is_overridable, run_overridden
from thunder_amp._paths import ModulePaths, is_method
from thunder_amp._policy import ModuleStack, Override
from thunder_amp._state import autocast_cache
from thunder_amp._torch.frames import MODULE_CALL


def modules_in(
    frames: Sequence[FrameType], paths: ModulePaths, outer: ModuleStack = (), *, learn: bool = False
) -> list[tuple[str, type]]:
    """`outer`, and then the modules whose code runs in `frames`, which come innermost first.

    With `learn`, an outermost module that `paths` does not know is added to it.
    """
    stack = list(outer)
    for frame in reversed(frames):
        if frame.f_code is MODULE_CALL or is_method(frame.f_code):
            if isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
                if learn and not stack and module not in paths:
                    paths.add(module, "")
                path = paths.of(module, stack[-1][0] if stack else "")
                if not stack or stack[-1][0] != path:
                    stack.append((path, type(module)))
    return stack


def call_overridden(
    fn: Any, args: Sequence[Any], kwargs: dict[str, Any], override: Override | None, devices: set[str]
) -> Any:
    # Autocast's own cache would carry copies from one dtype into the next.
    with autocast_cache(False):
        if override is None or not is_overridable(fn, kwargs):
            return fn(*args, **kwargs)
        return run_overridden(lambda args, kwargs: fn(*args, **kwargs), args, kwargs, override, devices)
