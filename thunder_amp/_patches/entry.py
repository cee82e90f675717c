"""Routes Thunder's ways in, whose own front door refuses or mishandles autocast before any hook runs."""

import functools
import types
from collections.abc import Callable
from typing import Any

import thunder


def _copy(function: Any) -> Any:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


stock_jit = _copy(thunder.jit)


# These run with Thunder's globals. Code is swapped, not names, so an earlier `from thunder import jit` follows too.
def _routed_jit(fn: Any, /, **options: Any) -> Any:
    return globals()["_thunder_amp_jit"](fn, **options)


def _routed_compile(fn: Any, recipe: Any, plugins: Any) -> Any:
    return globals()["_thunder_amp_compile"](fn, recipe, plugins)


def route_jit(router: Callable[..., Any]) -> None:
    """Send every call of `thunder.jit` to `router`, which may pass it on to `stock_jit`."""
    thunder._thunder_amp_jit = router
    thunder.jit.__code__, thunder.jit.__wrapped__ = _routed_jit.__code__, stock_jit


@functools.cache
def route_compile(router: Callable[..., Any]) -> None:
    """Send every call of `thunder.compile` to `router`, with the stock function as its first argument."""
    thunder._thunder_amp_compile = functools.partial(router, _copy(thunder.compile))
    thunder.compile.__code__ = _routed_compile.__code__


@functools.cache
def route_graphs(router: Callable[..., Any]) -> None:
    """Likewise for the graphs that Dynamo gives to a `ThunderCompiler`, which is also the backend of `thunderfx`."""
    from thunder.dynamo import ThunderCompiler

    stock = ThunderCompiler.__call__
    ThunderCompiler.__call__ = functools.wraps(stock)(
        lambda self, gm, sample_args: router(stock, self, gm, sample_args)
    )


def record_graph(backend: Any, graph: Any, compiled: Any) -> None:
    """List a graph where `thunderfx(...).last_traces` looks. It is never split."""
    from thunder.dynamo.utils import SubgraphInfo

    backend.subgraph_infos.append(SubgraphInfo(graph, None, None, [compiled], None, {}, []))


def extend_compile_stats(fallback: Callable[[Any], Any]) -> None:
    """`thunder.last_traces` and its like read an attribute that the results of `torch.compile` cannot be given."""
    stock = thunder.compile_stats
    thunder.compile_stats = functools.wraps(stock)(lambda fn: stock(fn) or fallback(fn))
