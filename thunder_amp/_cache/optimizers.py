"""Learning of the steps of the optimizers that train cached weights, through torch's global hooks."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .streams import is_capturing

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    """Calls `release` with the trained weights just before an update, and again after it.

    Before, so that the copies are gone when the optimizer needs its temporaries. After, so that a copy
    which another thread made half way through the update does not survive it.
    """

    def __init__(self, release: Callable[[list[Tensor]], None], is_cached: Callable[[Tensor], bool]) -> None:
        self._release, self._is_cached = release, is_cached
        # The optimizers that have no cached weight, by id, and how many weights each had when that was so.
        self._bystanders: dict[int, tuple[weakref.ref[Optimizer], int]] = {}
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._release_trained)

    def forget_bystanders(self) -> None:
        """A weight has joined the cache, and any optimizer may train it."""
        self._bystanders.clear()

    def _concerns_us(self, optimizer: Optimizer) -> bool:
        if torch.compiler.is_compiling():
            return False
        if is_capturing():  # the replays will write unseen, also to weights that are cached only later
            return True
        groups = optimizer.param_groups
        count = sum([len(group["params"]) for group in groups])
        known = self._bystanders.get(id(optimizer))
        if known is not None and known[0]() is optimizer and known[1] == count:
            return False
        if any(self._is_cached(weight) for group in groups for weight in group["params"]):
            return True
        self._bystanders[id(optimizer)] = weakref.ref(optimizer), count
        return False

    def _release_trained(self, optimizer: Optimizer, *_: Any) -> None:
        if self._concerns_us(optimizer):
            groups = optimizer.param_groups
            self._release([p for group in groups for p in group["params"] if p.requires_grad or p.grad is not None])

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        if not self._concerns_us(optimizer):
            return None
        positional = len(args) > 1 and _takes_closure_first(type(optimizer).step)  # args[0] is the optimizer
        closure = args[1] if positional else kwargs.get("closure")
        if not callable(closure):
            self._release_trained(optimizer)
            return None

        # Lightning runs a step's last forward in the closure, and that one can still use the copies.
        @functools.wraps(closure, updated=())
        def then_release(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            self._release_trained(optimizer)
            return loss

        if positional:
            return (args[0], then_release, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_release}


on_step = functools.cache(StepHooks)


@functools.lru_cache(maxsize=64)
def _takes_closure_first(step: Callable[..., Any]) -> bool:
    return list(inspect.signature(step).parameters)[1:2] == ["closure"]
