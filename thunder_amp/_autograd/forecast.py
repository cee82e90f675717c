"""Which pieces a backward is going to run, so that their kernels can be compiled together."""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from thunder_amp._autograd.nodes import NodeGraph
from thunder_amp._autograd.runner import Present, Runner


def prepare(graph: NodeGraph, first: Runner, waiting: Collection[str]) -> Callable[..., Any]:
    """The function of `first` for the values that are waiting. The pieces that follow from it are made ready too."""
    expected: list[tuple[Runner, Present]] = []

    def targets() -> Iterator[Any]:  # one piece's kernels are built while the next is finished
        for runner, present in _forecast(graph, first, set(waiting)):
            expected.append((runner, present))
            yield from runner.finished(present).steps.targets

    graph.compile_kernels(targets())
    for runner, present in expected:
        runner.ready[present] = runner.finished(present).function
    return first.ready[expected[0][1]]


def _forecast(graph: NodeGraph, first: Runner, names: set[str]) -> Iterator[tuple[Runner, Present]]:
    """It cannot know of gradients that the caller has yet to bring. A piece that gets one begins a new forecast."""
    cotangents = {node.place: node.cotangent for node in graph.nodes if node.piece.node_of is not None}
    seen: set[Runner] = set()
    later = graph.nodes[next(index for index, node in enumerate(graph.nodes) if first in node.runners) :]
    # Each node is asked only once those before it have added their names.
    reached = (node for node in later if not names.isdisjoint(node.piece.received))
    for runner in itertools.chain([first], (runner for node in reached for runner in node.runners)):
        if runner not in seen:
            seen.add(runner)
            piece, present = runner.piece, tuple(name in names for name in runner.piece.received)
            yield runner, present
            given = [*map(cotangents.get, piece.targets), *piece.sent]
            results = runner.finished(present).pruned.results
            names.update(name for name, x in zip(given, results, strict=True) if name and x is not None)
