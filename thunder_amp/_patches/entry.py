"""Routes calls of `thunder.jit`, whose own front door refuses or mishandles autocast before any hook runs."""

import functools
import types
from collections.abc import Callable
from typing import Any

import thunder

_stock = thunder.jit
stock_jit = types.FunctionType(_stock.__code__, _stock.__globals__, "jit", _stock.__defaults__, _stock.__closure__)
stock_jit.__kwdefaults__ = _stock.__kwdefaults__


def _routed(fn: Any, /, **options: Any) -> Any:
    return globals()["_thunder_amp_router"](fn, **options)


def route_jit(router: Callable[..., Any]) -> None:
    """Send every call of `thunder.jit` to `router`, which may pass it on to `stock_jit`."""
    # The code is swapped, not the name, so that an earlier `from thunder import jit` follows too.
    thunder._thunder_amp_router = router
    _stock.__code__ = _routed.__code__
    _stock.__wrapped__ = stock_jit


def extend_compile_stats(fallback: Callable[[Any], Any]) -> None:
    """`thunder.last_traces` and its like read an attribute that the results of `torch.compile` cannot be given."""
    stock = thunder.compile_stats
    thunder.compile_stats = functools.wraps(stock)(lambda fn: stock(fn) or fallback(fn))
