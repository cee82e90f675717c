"""Calls of Thunder's own symbols and transforms, which work only while Thunder itself is tracing."""

import types
from typing import Any

from thunder.core.symbol import Symbol

from thunder_amp._capture.python.native import home, within
from thunder_amp._errors import ThunderOnlyError
from thunder_amp._torch.tracing import autograd_function_apply

_TRACING_API = (
    *("thunder.clang", "thunder.torch", "thunder.numpy", "thunder.transforms", "thunder.distributed"),
    *("thunder.core.prims", "thunder.core.transforms", "thunder.core.proxies", "thunder.core.langctxs"),
)


class ThundersOwn:
    """A lookaside that refuses them."""

    def find(self, fn: Any, args: tuple[Any, ...]) -> None:
        if type(fn) is Symbol:
            name = f"Thunder's symbol {fn.name}"
        elif type(fn) is types.FunctionType and within(home(fn), _TRACING_API):
            name = f"{home(fn)}.{fn.__code__.co_name}"
        elif fn is autograd_function_apply and args and type(args[0]) is types.FunctionType:  # torch's takes graphs
            name = "autograd_function_apply on Python functions"
        else:
            return
        raise ThunderOnlyError(f"It calls {name}, which needs Thunder's own tracing.")
