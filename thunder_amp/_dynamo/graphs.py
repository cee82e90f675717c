"""The backend: one of Dynamo's graphs as a compiled function."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thunder_amp._capture import FxGraph
from thunder_amp._dynamo import history, inputs, places
from thunder_amp._jit import Compiler, Options, Stats
from thunder_amp._policy import require_matches


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> "CompiledGraph":
    """What `torch.compile` calls for each graph. `options` are those of `thunder_amp.jit`."""
    if mode is not None:
        raise ValueError(f"mode={mode!r} is Inductor's. Pass the options of thunder_amp.jit as options={{...}}.")
    return CompiledGraph(module, options or {})


class CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, given: Mapping[str, Any]) -> None:
        self._module, self._options = module, Options.parse(module.forward, given)
        self._floats = inputs.unwrap_floats(module)
        self._roots = places.roots(module)
        self._compiled: dict[places.Place | None, tuple[Compiler, FxGraph]] = {}

    @property
    def _lc_cs(self) -> Stats:
        """For `thunder.last_traces`. With a Policy each place has a compiler; this is the newest one's."""
        return next((compiler.stats for compiler, _ in reversed(self._compiled.values())), Stats())

    def __call__(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        # Dynamo uses one graph for all modules of a class, but a Policy may tell them apart by their paths.
        key = places.locate(frame, self._roots) if self._options.policy is not None else None
        if key not in self._compiled:
            if self._options.policy and (known := places.reachable_modules(frame)).roots:
                require_matches(self._options.policy, known.classes, known.roots)
            self._compiled.setdefault(key, self._prepare(key or places.locate(frame, self._roots)))
        compiler, graph = self._compiled[key]
        history.record(frame, compiler)
        if self._floats:
            args = tuple(x.item() if index in self._floats else x for index, x in enumerate(args))
        return compiler.run(graph, args, {})

    def _prepare(self, place: places.Place) -> tuple[Compiler, FxGraph]:
        names = inputs.names(self._module, place)
        compiler = Compiler(self._options, f"a graph of {place.function}", inputs.varying_sizes(self._module, names))
        return compiler, FxGraph(self._module, names, functools.partial(places.modules_of, place))
