"""A compiled function."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture import ORIGINAL
from thunder_amp._jit.compiler import Compiler


def wrap(compiler: Compiler, like: Callable[..., Any], target: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """A function with the signature of `like` that runs `target()` compiled."""
    run, is_dynamo_compiling = compiler.run, torch.compiler.is_dynamo_compiling
    run_outside_dynamo = torch.compiler.disable(run)

    @functools.wraps(like, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return (run_outside_dynamo if is_dynamo_compiling() else run)(target(), args, kwargs)

    return _marked(compiled, compiler, target)


def compile_function(compiler: Compiler, fn: Callable[..., Any]) -> Callable[..., Any]:
    if type(fn) is not types.MethodType:
        return wrap(compiler, fn, lambda: fn)
    # A method stays a method. After `model.forward = jit(model.forward)`, a deep copy must use its own weights.
    function, run, is_dynamo_compiling = fn.__func__, compiler.run, torch.compiler.is_dynamo_compiling
    run_outside_dynamo = torch.compiler.disable(run)

    @functools.wraps(function, updated=())
    def compiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (run_outside_dynamo if is_dynamo_compiling() else run)(types.MethodType(function, self), args, kwargs)

    return types.MethodType(_marked(compiled, compiler, lambda: function), fn.__self__)


def _marked(compiled: Callable[..., Any], compiler: Compiler, target: Callable[[], Any]) -> Callable[..., Any]:
    options = compiler.options
    vars(compiled).update(
        {
            ORIGINAL: target,
            "_lc_cd": options.data,
            "_lc_cs": compiler.stats,
            "_lc_transforms": list(options.transforms),
        },
        _thunder_amp_compiler=compiler,
    )
    return compiled


def compiler_of(compiled: Any) -> Compiler | None:
    """The compiler behind a compiled function or module."""
    return getattr(compiled, "_thunder_amp_compiler", None)
