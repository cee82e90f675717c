"""Which graphs ran in the last call of something that `torch.compile` returned.

Dynamo shares graphs between all that it compiles with equal options, so only the running call can say whose they are.
"""

import inspect
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch

from thunder_amp._jit import Compiler
from thunder_amp._patches.entry import extend_compile_stats
from thunder_amp._torch.dynamo import eval_frame, innermost_backend, is_entry
from thunder_amp._torch.frames import outward
from thunder_amp._torch.modules import compiled_call_of

# By the context object that each `torch.compile(...)` makes.
_last_call: "weakref.WeakKeyDictionary[Any, list[Compiler]]" = weakref.WeakKeyDictionary()


def record(frame: FrameType, compiler: Compiler) -> None:
    for entry in filter(is_entry, outward(frame)):
        # A frame cannot be referred to weakly, and holding it would hold its arguments. So the frame holds the list.
        variables = entry.f_locals
        ran = _last_call[variables["self"]] = variables.setdefault("<thunder_amp graphs>", [])
        ran.append(compiler)


def _context(compiled: Any) -> Any:
    if isinstance(compiled, eval_frame.OptimizedModule):
        return compiled.dynamo_ctx
    if isinstance(compiled, torch.nn.Module):
        compiled = compiled_call_of(compiled) or compiled.forward
    compiled = getattr(compiled, "__func__", compiled)
    if inspect.isfunction(compiled) and compiled.__globals__ is vars(eval_frame):
        return inspect.getclosurevars(compiled).nonlocals.get("self")
    return None


def compilers_of(compiled: Any) -> list[Compiler]:
    """The compilers of the graphs that ran in the last call, in order. Empty if `compiled` is not ours."""
    context = _context(compiled)
    return [] if context is None else list(_last_call.get(context, ()))


def options_of(compiled: Any) -> Mapping[str, Any] | None:
    """The `options` that `torch.compile` was given with this backend; None for anything else."""
    layer = innermost_backend(_context(compiled))
    is_ours = getattr(getattr(layer, "compiler_fn", None), "__module__", "").startswith("thunder_amp.")
    return layer.kwargs.get("options", {}) if is_ours else None


class GraphRun:
    """One of Dynamo's graphs, for `thunder.last_traces`, `last_backward_traces`, `cache_misses` and their like."""

    def __init__(self, compiler: Compiler) -> None:
        self._thunder_amp_compiler, self._lc_cs, self._lc_cd = compiler, compiler.stats, compiler.options.data

    def __repr__(self) -> str:
        return f"<{self._thunder_amp_compiler.name}>"


def last_graphs(compiled: Any) -> list[GraphRun]:
    """The graphs that ran in the last call of a `torch.compile(..., backend="thunder_amp")` function or module.

    They are in the order in which they ran. Pass each to `thunder.last_traces` or `thunder.last_backward_traces`.
    """
    if _context(compiled) is None:
        raise TypeError(f"last_graphs() takes what torch.compile returned, not a {type(compiled).__name__}.")
    return list(map(GraphRun, compilers_of(compiled)))


def _stats(compiled: Any) -> Any:
    compilers = list(dict.fromkeys(compilers_of(compiled)))
    if len(compilers) > 1:
        raise TypeError(f"The last call ran {len(compilers)} graphs. Pass one of thunder_amp.last_graphs(compiled).")
    return compilers[0].stats if compilers else None


extend_compile_stats(_stats)
