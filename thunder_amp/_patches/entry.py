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


def _routed(*args: Any, _router: Callable[..., Any], **kwargs: Any) -> Any:
    return _router(*args, **kwargs)


def _route(function: Any, router: Callable[..., Any]) -> None:
    """Code is swapped, not names, so an earlier `from thunder import jit` follows too."""
    stock = function.__wrapped__ = _copy(function)
    function.__code__, function.__defaults__ = _routed.__code__, None
    function.__kwdefaults__ = {"_router": functools.partial(router, stock)}


def route_jit(router: Callable[..., Any]) -> None:
    """Send every call of `thunder.jit` to `router`, which may pass it on to `stock_jit`."""
    _route(thunder.jit, lambda _, /, *args, **options: router(*args, **options))


@functools.cache
def route_compile(router: Callable[..., Any]) -> None:
    """Send every call of `thunder.compile` to `router`, with the stock function as its first argument."""
    _route(thunder.compile, router)


@functools.cache
def route_distributing(router: Callable[..., Any]) -> None:
    """Likewise for the functions that spread a compiled module over processes. They insist on a ThunderModule."""
    from thunder.distributed import column_parallel, ddp, fsdp, row_parallel

    for function in (ddp, fsdp, column_parallel, row_parallel):
        _route(function, router)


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
