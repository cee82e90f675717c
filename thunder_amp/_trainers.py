"""The weight cache inside a Lightning Trainer's autocast region.

Lightning 2.6 opens that region with `cache_enabled=False`, because of faults of torch's cache that ours does not have.
So the flag is set for the calls of our modules alone, and only if the innermost region is the Trainer's own.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunder_amp._jit import forward_of
from thunder_amp._state import autocast_cache, nesting_depth
from thunder_amp._torch.autograd import top_saved_tensor_hooks
from thunder_amp._torch.frames import outward, recomputations


class _Thread(threading.local):
    depth: int | None = None  # that of the Trainer's region, while it is open and has turned the cache off
    answers: Iterator[bool] | None = None  # while a checkpoint runs its function again: what its calls got at first


_thread = _Thread()


def follow_regions(plugin: Any) -> None:
    """Take note of the regions that this precision plugin opens, unless they are the work of the user's subclass."""
    methods = [getattr(type(plugin), name, None) for name in ("forward_context", "autocast_context_manager")]
    is_lightnings = all(getattr(x, "__module__", "").startswith(("lightning.", "pytorch_lightning.")) for x in methods)
    if is_lightnings and "forward_context" not in vars(plugin):
        plugin.forward_context = functools.partial(_noted_region, plugin)


@contextlib.contextmanager
def _noted_region(plugin: Any) -> Iterator[None]:
    outer, was_enabled = _thread.depth, torch.is_autocast_cache_enabled()
    with type(plugin).forward_context(plugin):
        try:
            _thread.depth = nesting_depth() if was_enabled and not torch.is_autocast_cache_enabled() else None
            yield
        finally:
            _thread.depth = outer


def switch_cache(twin: Any, enabled: bool) -> None:
    """Turn the cache on for this compiled module's calls in a Trainer's region, or off for all its calls."""
    forward_of(twin).around = _with_cache if enabled else functools.partial(_with_flag, False)


def _with_cache(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _gets_cache():
        return forward(*args, **kwargs)
    try:
        return _with_flag(True, forward, args, kwargs)
    finally:
        stats = getattr(forward, "_lc_cs", None)
        if stats is None or stats.eager_calls:  # code that ran eagerly has filled torch's own cache
            torch.clear_autocast_cache()


def _gets_cache() -> bool:
    """A checkpoint makes this call again in the backward, outside the region, and must get the same trace there."""
    if _thread.answers is None and _thread.depth is None:
        return False
    checkpoints = _answers_of_checkpoints()
    if _thread.answers is not None:
        answer = next(_thread.answers, False)
    else:  # hooks that are not those of torch's checkpoint may be another library's, which we cannot follow
        answer = _thread.depth == nesting_depth() and bool(checkpoints or top_saved_tensor_hooks(True) is None)
    for answers in checkpoints:
        answers.append(answer)
    return answer


def _answers_of_checkpoints() -> list[list[bool]]:
    """A list for each checkpoint round this call, which its recomputation will read."""
    frames = list(outward(sys._getframe(1), until=_recompute.__code__))
    lists = []
    for _, holder, name in recomputations(frames):
        if not hasattr(holder, "_thunder_amp_answers"):
            holder._thunder_amp_answers = []
            setattr(holder, name, functools.partial(_recompute, holder._thunder_amp_answers, getattr(holder, name)))
        lists.append(holder._thunder_amp_answers)
    return lists


def _recompute(answers: list[bool], fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, _thread.answers = _thread.answers, iter(answers)
    try:
        return fn(*args, **kwargs)
    finally:
        _thread.answers = outer


def _with_flag(enabled: bool, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with autocast_cache(enabled):
        return forward(*args, **kwargs)
