"""Repairs that Thunder 0.2.6 needs before it imports and runs on current torch, each named for its fault.

The start-up hook runs this file by its path when `import thunder` comes first, so it must not import
thunder_amp. It can therefore run twice: each repair looks for its fault and does nothing if that is absent.
"""

import functools
import importlib
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def mended() -> Iterator[None]:
    """Import Thunder inside this block. Whatever it lends to torch is taken back on the way out."""
    # Thunder imports this anyway. Doing it first keeps the lent attributes out of Dynamo's tables.
    importlib.import_module("torch._dynamo")
    with _named_tensor_methods_are_gone(), _function_apply_is_a_builtin(), _transformer_engine_is_missed_aloud():
        yield
    _legacy_nvfuser_module_is_gone()


@contextmanager
def _named_tensor_methods_are_gone() -> Iterator[None]:
    """Thunder's table of operators mentions five Tensor methods that torch 2.13 removed."""

    def placeholder(name: str) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")

        method.__name__ = name
        return method

    names = ("align_as", "align_to", "has_names", "refine_names", "rename")
    lent = {name: placeholder(name) for name in names if not hasattr(torch.Tensor, name)}
    for name, method in lent.items():
        setattr(torch.Tensor, name, method)
    try:
        yield
    finally:
        for name in lent:
            delattr(torch.Tensor, name)
    # Thunder walks the table again later, and looks each entry up on Tensor by its name.
    table = sys.modules["thunder.torch.default_torch_ops"].torch_auto_registered_ops
    table[torch.Tensor] = [method for method in table[torch.Tensor] if method not in lent.values()]


@contextmanager
def _function_apply_is_a_builtin() -> Iterator[None]:
    """Thunder keys its lookaside for custom autograd Functions on `Function.apply.__func__`, gone in torch 2.14."""
    function = torch.autograd.Function
    if hasattr(function.apply, "__func__"):
        yield
        return

    builtin = vars(function)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return builtin.__get__(None, cls)(*args, **kwargs)

    function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        function.apply = builtin  # type: ignore[method-assign]

    jit_ext: Any = sys.modules["thunder.core.jit_ext"]
    trace_function = jit_ext._general_jit_lookaside_map.pop(apply, None)
    if trace_function is None:  # Thunder was imported, and mended, before this block
        return
    find_lookaside = jit_ext.general_jit_lookaside

    @functools.wraps(find_lookaside)
    def general_jit_lookaside(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The builtin is a different object for each subclass, so no key in Thunder's map can stand for it.
        owner = fn.__self__ if isinstance(fn, types.BuiltinMethodType) and fn.__name__ == "apply" else None
        if isinstance(owner, type) and issubclass(owner, function):
            return functools.wraps(trace_function)(functools.partial(trace_function, jit_ext.wrap_const(owner)))
        return find_lookaside(fn, *args, **kwargs)

    jit_ext.general_jit_lookaside = general_jit_lookaside


@contextmanager
def _transformer_engine_is_missed_aloud() -> Iterator[None]:
    """Thunder warns at import that an optional package is not installed."""
    # Not catch_warnings: that would also undo the filters which other modules add while Thunder imports them.
    warnings.filterwarnings("ignore", message="transformer_engine module not found")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        if ours in warnings.filters:
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def _legacy_nvfuser_module_is_gone() -> None:
    """Thunder's first fusion imports `nvfuser`, but the wheels hold only `nvfuser_direct`."""
    executor: Any = sys.modules.get("thunder.executors.nvfuserex_impl")
    if executor is None or executor.nvfuser.__name__ != "nvfuser_direct":
        return

    @functools.lru_cache(maxsize=2048)
    def compute_contiguity(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[tuple[Any, ...], ...]:
        return tuple(tuple(part) for part in executor.nvfuser.compute_tensor_descriptor(shape, stride))

    executor.compute_contiguity = compute_contiguity
