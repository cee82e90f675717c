"""`thunder_amp.jit`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from thunder_amp._jit.compiler import Compiler
from thunder_amp._jit.function import compile_function
from thunder_amp._jit.module import compile_module, require_policy_to_fit
from thunder_amp._jit.options import Options, checked

Compilable = TypeVar("Compilable", bound=Callable[..., Any])

_NOT_GIVEN: Any = object()


@overload
def jit(fn: Compilable, /, **options: Any) -> Compilable: ...
@overload
def jit(**options: Any) -> Callable[[Compilable], Compilable]: ...
def jit(fn: Any = _NOT_GIVEN, /, **options: Any) -> Any:
    """Compile a function or a module, so that under `torch.autocast` it casts as eager does and fuses the casts.

    It takes the options of `thunder.jit`, and:

    - `weight_cache`: `"auto"`, `"region"` or `"always"`; how long the low-precision copy of a weight is kept.
    - `policy`: a `Policy`, or a mapping to make one of, that overrides the dtype of some modules or ops.
    - `max_compilations`: how often to compile for new shapes before running them eagerly; 8 by default.
    - `fullgraph`: raise `UnsupportedError` for code that cannot be traced, instead of running it eagerly.
    - `dynamic`: as in `torch.compile`. True makes the arguments' sizes symbols at once, and False never.
    - `background`: calls run unfused while their kernels compile in another process, instead of waiting.

    Given only options, it returns a decorator.
    """
    if fn is _NOT_GIVEN:
        return functools.partial(jit, **checked(options))
    if isinstance(fn, torch.nn.Module):
        twin = compile_module(fn, options)
        require_policy_to_fit(twin)
        return twin
    if isinstance(fn, type) and issubclass(fn, torch.nn.Module):
        advice = f"Write jit({fn.__name__}(...)), or decorate its forward."
        warnings.warn(f"jit() got a module's class, whose instances will not be compiled. {advice}", stacklevel=2)
    if isinstance(fn, staticmethod):
        return staticmethod(jit(fn.__func__, **options))
    if not callable(fn):
        raise TypeError(f"jit() takes a function or a module, not {type(fn).__name__}")
    compiler = Compiler(Options.parse(fn, options), getattr(fn, "__name__", type(fn).__name__))
    return compile_function(compiler, fn)
