"""nvFuser fails to schedule some mixes of reshapes and slices. Such a region runs as several fusions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from thunder_amp._compiling import compiling
from thunder_amp._ir import leaves
from thunder_amp._torch.storage import is_out_of_memory
from thunder_amp._unobserved import plain_tensors
from thunder_amp.executors.nvfuser._kernel import Kernel, Launch


class Splittable:
    """nvFuser schedules only when it sees real tensors. If that fails, each half of the graph gets its own try."""

    def __init__(self, graph: GraphModule, inputs: Sequence[Any]) -> None:
        self._graph = graph
        self._run: Launch = Kernel(graph, inputs)

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        try:
            return self._run(*args)
        except RuntimeError as error:
            if not isinstance(self._run, Kernel) or is_out_of_memory(error) or len(_stored(self._graph)) < 2:
                raise
        with compiling("generating kernels"), plain_tensors():
            halves = _Halves(self._graph)
        results = halves(*args)  # if they fail too, as they do on a bad value, the region stays whole
        self._run = halves
        return results

    def shortcut(self, usual: Launch, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Launch:
        return self._run.shortcut(usual, tensors, sizes) if isinstance(self._run, Kernel) else usual


class _Halves:
    def __init__(self, graph: GraphModule) -> None:
        stored = _stored(graph)
        early = stored[: len(stored) // 2]
        self._inputs = list(graph.graph.find_nodes(op="placeholder"))
        self._results = list(leaves(graph.graph.output_node().args))
        late_results = [x for x in self._results if x not in early]
        between = [x for x in early if x in self._results or x in _needed(late_results, early)]
        halves = [(self._inputs, between), ([*self._inputs, *between], late_results)]
        self._halves = [(_part(graph, inputs, results), inputs, results) for inputs, results in halves if results]

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        values = dict(zip(self._inputs, args, strict=True))
        for part, inputs, results in self._halves:
            values.update(zip(results, part(*(values[x] for x in inputs)), strict=True))
        return [values[x] for x in self._results]


def _stored(graph: GraphModule) -> list[Node]:
    """The tensors that can pass from one half to the other. Each half repeats the views and sizes that it needs."""

    def is_view(node: Any) -> bool:
        return is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)

    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return [node for node in calls if isinstance(node.meta.get("val"), Tensor) and not is_view(node)]


def _needed(results: Sequence[Node], given: Sequence[Node]) -> set[Node]:
    found, waiting = set(), list(results)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node in given else node.all_input_nodes
    return found


def _part(whole: GraphModule, inputs: Sequence[Node], results: Sequence[Node]) -> Splittable:
    graph, needed = Graph(), _needed(results, inputs)
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta = node.meta
    for node in whole.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return Splittable(GraphModule(whole, graph), [node.meta["val"] for node in inputs])
