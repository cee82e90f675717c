"""What happens to a call that no trace serves: its own code runs eagerly, and each module that it calls is compiled.

A module that cannot be traced either is treated in the same way, so the eager code ends at the smallest module that
holds the cause.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunder_amp._capture import FxGraph
from thunder_amp._eager import Stretch
from thunder_amp._jit.options import Options
from thunder_amp._jit.refusal import Reason
from thunder_amp._jit.stats import Split, Stats
from thunder_amp._jit.twin import original_of
from thunder_amp._paths import ModulePaths, join_paths
from thunder_amp._policy import ModuleStack, Policy, policy_within, require_matches
from thunder_amp._torch.frames import MODULE_CALL
from thunder_amp._torch.modules import children_of, has_only_forward_hooks, own_parameters, plain_call_of

if TYPE_CHECKING:
    from thunder_amp._jit.compiler import Compiler

_WHAT_NOW = "thunder_amp.explain() lists all that ran eagerly, and fullgraph=True makes this an error."


class Invocation(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Entered(threading.local):
    """The part whose compiler was called last on this thread."""

    stretch: Stretch | None = None
    split: Split | None = None


_entered = _Entered()


class Fallback:
    def __init__(self, options: Options, name: str, stats: Stats, make_compiler: Callable[..., "Compiler"]) -> None:
        self._options, self._name, self._stats, self._make_compiler = options, name, stats, make_compiler
        self._parts: dict[Hashable, Compiler] = {}
        self._families: dict[Hashable, list[Compiler]] = {}  # the parts that may be able to use each other's traces
        self._told: set[Hashable] = set()
        self._has_checked_policy = False

    def run(self, call: Invocation, reason: Reason, *, compile_parts: bool, tell: bool = True) -> Any:
        split = Split()
        if tell:
            self.tell(reason, split)
        self._stats.eager_calls += 1
        if compile_parts or self._stats.last_entry is None:
            self._stats.last_entry, self._stats.last_split = None, split
        split.eager[""] = reason
        if isinstance(call.fn, FxGraph):
            return self._run_graph(call.fn, call.args)
        paths = self._paths(call, reason)
        owner = getattr(call.fn, "__self__", None)
        modules: ModuleStack = [("", type(owner))] if isinstance(owner, torch.nn.Module) else []
        parts = _worth_compiling(paths) if compile_parts else ()
        call_part = functools.partial(self._call_part, split) if compile_parts else None
        stretch = Stretch(paths, self._options.policy, modules, parts, call_part)
        return stretch.start(call.fn, *call.args, **call.kwargs)

    def tell(self, reason: Reason, split: Split | None = None, path: str = "") -> None:
        """Warn once of each cause, and at most once in a call."""
        if reason.key in self._told:
            return
        if split is None or not split.has_warned:
            module = join_paths(path, reason.site.module)
            where = f"the module {module!r} of {self._name}" if module else self._name
            site, line = reason.site, "" if reason.site.filename is None else f", at {reason.site}"
            message = f"Code in {where} runs eagerly{line}. {reason.cause} {_WHAT_NOW}"
            warnings.warn_explicit(message, reason.warning, site.filename or "thunder_amp", site.line or 0)
        self._told.add(reason.key)
        if split is not None:
            split.has_warned = True

    def _paths(self, call: Invocation, reason: Reason) -> ModulePaths:
        paths = ModulePaths.reached_by(*call)
        for path, reference in reason.modules:
            if (module := reference()) is not None and module not in paths:
                paths.add(module, path)
        if self._options.policy and paths.roots and not (self._has_checked_policy or self._stats.cache_misses):
            require_matches(self._options.policy, paths.classes, paths.roots)
            self._has_checked_policy = True
        return paths

    def _run_graph(self, graph: FxGraph, args: tuple[Any, ...]) -> Any:
        if not self._options.policy:
            return graph(*args)
        stretch = Stretch(ModulePaths(), self._options.policy, [])
        return stretch.start(graph.interpret, args, functools.partial(setattr, stretch, "modules"))

    def _call_part(
        self,
        split: Split,
        stretch: Stretch,
        module: torch.nn.Module,
        only_forward: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        compiler = self._compiler_for(stretch, module, only_forward)
        stats, outer = compiler.stats, (_entered.stretch, _entered.split)
        calls, misses, eager_calls = stats.calls, stats.cache_misses, stats.eager_calls
        try:
            _entered.stretch, _entered.split = stretch, split
            return compiler.run(module.forward if only_forward else plain_call_of(module), args, kwargs)
        finally:
            _entered.stretch, _entered.split = outer
            self._stats.calls += stats.calls - calls
            self._stats.cache_misses += stats.cache_misses - misses
            if stats.eager_calls == eager_calls and stats.last_entry is not None:
                split.compiled[stretch.modules[-1][0]] = stats

    def _compiler_for(self, stretch: Stretch, module: torch.nn.Module, only_forward: bool) -> "Compiler":
        path, kind = stretch.modules[-1]
        key = only_forward, tuple(stretch.modules) if stretch.has_policy else (path, kind)
        if key not in self._parts:
            policy: Policy | None = None
            if stretch.has_policy:
                policy = policy_within(stretch.policy, stretch.modules, module, stretch.paths) or None
            self._parts[key] = self._make_compiler(
                replace(self._options, policy=policy),
                path or kind.__name__,
                family=self._families.setdefault((kind, policy, only_forward), []),
                make_fallback=functools.partial(PartFallback, self),
            )
        return self._parts[key]


class PartFallback:
    """The fall-back of a module which is called by eager code. It carries on in the call that is under way."""

    def __init__(self, whole: Fallback, stats: Stats) -> None:
        self._whole, self._stats = whole, stats

    def run(self, call: Invocation, reason: Reason, *, compile_parts: bool, tell: bool = True) -> Any:
        stretch, split = _entered.stretch, _entered.split
        assert stretch is not None and split is not None
        if tell:
            self.tell(reason)
        self._stats.eager_calls += 1
        path = stretch.modules[-1][0]
        split.eager.setdefault(path, reason)
        if not compile_parts:
            return replace(stretch, call_part=None).run(*call)
        fn: Any = call.fn
        is_module_call = getattr(fn, "__code__", None) is MODULE_CALL
        if is_module_call and has_only_forward_hooks(fn.__self__):  # they may be the cause
            return stretch.run_hooks(fn.__self__, call.args, call.kwargs)
        return stretch.run(*call)

    def tell(self, reason: Reason) -> None:
        assert _entered.stretch is not None
        self._whole.tell(reason, _entered.split, _entered.stretch.modules[-1][0])


def _worth_compiling(paths: ModulePaths) -> list[torch.nn.Module]:
    """Not those of torch's own that are a single op without weights, nor those that DataParallel is going to copy."""
    copied = tuple(f"{path}.".lstrip(".") for path, x in paths.modules.items() if type(x) is torch.nn.DataParallel)
    return [
        original_of(module)
        for path, module in paths.modules.items()
        if (own_parameters(module) or children_of(module) or not type(module).__module__.startswith("torch.nn."))
        and not path.startswith(copied)
    ]
