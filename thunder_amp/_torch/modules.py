"""A module's forward hooks, run round something other than its `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as nn_module


def has_only_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether it has hooks, and `call_in_hooks` does for it all that `__call__` would."""
    others = module._backward_hooks or module._backward_pre_hooks or module._forward_hooks_always_called
    return bool(module._forward_hooks or module._forward_pre_hooks) and not (others or nn_module._has_any_global_hook())


def call_in_hooks(module: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            if (changed := hook(module, args, kwargs)) is not None:
                args, kwargs = changed
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = forward(*args, **kwargs)
    for key, hook in list(module._forward_hooks.items()):
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result
