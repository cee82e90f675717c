"""A module's own tables, and its hooks."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as nn_module

# Keys of a module's `__dict__`.
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
CHILDREN = "_modules"
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
# For each, the global of `torch.nn.modules.module` that has such hooks for all modules.
GLOBAL_HOOKS = {
    "_forward_hooks": "_global_forward_hooks",
    "_forward_pre_hooks": "_global_forward_pre_hooks",
    "_backward_hooks": "_global_backward_hooks",
    "_backward_pre_hooks": "_global_backward_pre_hooks",
}

# The tables themselves, which may hold None and may be written.
children_of = operator.attrgetter(CHILDREN)
own_parameters = operator.attrgetter("_parameters")
own_buffers = operator.attrgetter("_buffers")

# Methods that a subclass may override: `plain_call`, and the one that copies a module for `DataParallel`.
PLAIN_CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"

# `Module.__call__`, and what that runs unless the module is compiled in place: the hooks and the forward.
outer_call, plain_call = torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl
plain_call_of = operator.attrgetter(PLAIN_CALL)
compiled_call_of = operator.attrgetter("_compiled_call_impl")  # what `module.compile()` has set, or None
wrapped_by_dynamo = operator.attrgetter("_orig_mod")  # the module inside what `torch.compile` returns


def has_old_backward_hooks(module: torch.nn.Module) -> bool:
    """Those of the deprecated `register_backward_hook`."""
    return bool(module._get_backward_hooks()[1])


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
