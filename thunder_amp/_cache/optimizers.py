"""Learning of every optimizer's step, through torch's global hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def on_step(release: Callable[[list[Tensor]], None]) -> None:
    """Call `release` with the trained weights just before an update, and again after it.

    Before, so that the copies are gone when the optimizer needs its temporaries. After, so that a copy
    which another thread made half way through the update does not survive it.
    """

    def release_trained(optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            groups = optimizer.param_groups
            release([p for group in groups for p in group["params"] if p.requires_grad or p.grad is not None])

    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        positional = len(args) > 1  # the first is the optimizer
        closure = args[1] if positional else kwargs.get("closure")
        if not callable(closure) or torch.compiler.is_compiling():
            release_trained(optimizer)
            return None

        # Lightning runs a step's last forward in the closure, and that one can still use the copies.
        @functools.wraps(closure, updated=())
        def then_release(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            release_trained(optimizer)
            return loss

        if positional:
            return (args[0], then_release, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_release}

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(release_trained)
