"""Where `thunder.jit`, `thunder.compile`, `ThunderCompiler` and `thunder.distributed` lead."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._dynamo import CompiledGraph
from thunder_amp._install.options import for_us, need_for_stock
from thunder_amp._install.stock import as_thunder_module, compile_on_stock, with_notice, with_stock_in_reserve
from thunder_amp._jit import DEFAULT_TRANSFORM, CompiledModule, forward_of, jit
from thunder_amp._patches import entry
from thunder_amp._transforms import AutocastTransform

_installed = False


def install() -> None:
    """From now on, `thunder.jit`, `thunder.compile` and `thunderfx` do what `thunder_amp.jit` does.

    A call that needs Thunder's own symbols still gets stock Thunder. Functions compiled earlier stay as they are.
    """
    global _installed
    entry.route_compile(_compile)
    entry.route_distributing(_distribute)
    entry.route_graphs(_compile_graph)
    _installed = True


def uninstall() -> None:
    """Undo `install()`. Functions compiled in between stay as they are."""
    global _installed
    _installed = False


def _jit(fn: Any, /, **options: Any) -> Any:
    ours = [transform for transform in options.get("transforms") or () if isinstance(transform, AutocastTransform)]
    is_asked_for = any(transform is not DEFAULT_TRANSFORM for transform in ours)
    if is_asked_for or (ours and not _installed):
        return jit(fn, **options)
    if not _installed:
        return entry.stock_jit(fn, **options)
    if (why := need_for_stock(options)) is not None:
        return compile_on_stock(fn, options, why)
    if isinstance(fn, staticmethod):
        return staticmethod(_jit(fn.__func__, **options))
    compiled = jit(fn, **for_us(options))
    if isinstance(compiled, CompiledModule):
        forward = forward_of(compiled)
        if forward.whole is not None:
            forward.whole = with_stock_in_reserve(forward.whole, forward.module.forward, options)
        return compiled
    if isinstance(compiled, types.MethodType):
        return types.MethodType(with_stock_in_reserve(compiled.__func__, fn.__func__, options), fn.__self__)
    return with_stock_in_reserve(compiled, fn, options)


def _compile(stock: Callable[..., Any], fn: Any, recipe: Any = "auto", plugins: Any = None) -> Any:
    """Thunder's own recipes only work round what its tracing cannot do. Any other comes back through `thunder.jit`."""
    is_for_transformers = type(recipe).__module__ == "thunder.recipes.hf_transformers" and not recipe.plugins
    if _installed and not plugins and (recipe in ("auto", "base", "hf-transformers") or is_for_transformers):
        return _jit(fn)
    return stock(fn, recipe, plugins)


def _distribute(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`stock` adds a transform to the ThunderModule, and that comes back through `thunder.jit`."""

    def for_thunder(value: Any) -> Any:
        return as_thunder_module(value) if _installed and isinstance(value, CompiledModule) else value

    return stock(*map(for_thunder, args), **{name: for_thunder(value) for name, value in kwargs.items()})


def _compile_graph(stock: Callable[..., Any], backend: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    if not _installed:
        return stock(backend, graph, inputs)
    if (why := need_for_stock(backend.thunder_options)) is not None:
        backend.thunder_options = with_notice(backend.thunder_options, "A graph of ThunderCompiler", why)
        return stock(backend, graph, inputs)
    compiled = CompiledGraph(graph, for_us(backend.thunder_options))
    entry.record_graph(backend, graph, compiled)
    return compiled


entry.route_jit(_jit)
