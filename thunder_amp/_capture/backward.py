"""Records the backward by running torch's engine on the fakes. It is cut at each output, where the caller's joins."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from thunder_amp._capture.tensors.calls import Calls
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Op, Site, Value
from thunder_amp._torch.autograd import run_engine
from thunder_amp._torch.dispatch import TorchDispatchMode, no_autocast, no_function_modes

aten = torch.ops.aten

Grads = Sequence[torch.Tensor | None]


class Dependence:
    """Which of some source values each value depends on, through ops' results and their writes in place."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._sources = {name: frozenset({name}) for name in sources}
        self._base: dict[str, str] = {}

    def of(self, *names: str) -> frozenset[str]:
        memory = (self._base.get(name, name) for name in names)
        return frozenset().union(*(self._sources.get(name, ()) for name in (*names, *memory)))

    def follow(self, op: Op) -> frozenset[str]:
        """Take in the next op, and say what it depends on."""
        sources = self.of(*op.reads)
        self._base.update({view: self._base.get(base, base) for view, base in op.views.items()})
        written = (self._base.get(name, name) for name in op.mutates)
        self._sources.update(dict.fromkeys((*op.writes, *written), sources))
        return sources


def caused_by(gradient: torch.Tensor, *causes: torch.Tensor) -> torch.Tensor:
    """Marks a gradient that is not computed from `causes`, but exists only in a backward that reaches one of them."""
    return gradient


def flat(calls: Iterable[Op]) -> Iterator[Op]:
    for call in calls:
        yield from call.subsymbols or [call]


def autograd_nodes(outputs: Iterable[torch.Tensor]) -> set[Any]:
    nodes: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _no_nan_checks() -> torch.autograd.set_detect_anomaly:
    return torch.autograd.set_detect_anomaly(False)  # fakes have no values


class _Seeds(TorchDispatchMode):
    """The engine wants a gradient for each root. These stand for none: a sum with one is the other term."""

    def __init__(self, seeds: list[torch.Tensor]) -> None:
        super().__init__()
        self.ids = set(map(id, seeds))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if operator is aten.add.Tensor and len(terms := [x for x in args[:2] if id(x) not in self.ids]) == 1:
            return terms[0]
        with no_function_modes():
            return operator(*args, **(kwargs or {}))


class Backward:
    def __init__(self, recorder: Recorder, calls: Calls) -> None:
        self._recorder, self._calls = recorder, calls
        self.site: Site | None = None  # of the call whose node is running
        self.causes: list[torch.Tensor] = []  # the gradients that made it run
        self._first_op = 0
        self._may_see_none: list[list[torch.Tensor]] = []  # the gradients of each such node
        self._cotangents: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)  # by node and result
        self._inherited: dict[Any, list[torch.Tensor]] = defaultdict(list)  # causes of nodes that got None

    def record(
        self, roots: list[torch.Tensor], cotangents: list[torch.Tensor], wanted: list[GradientEdge]
    ) -> tuple[Grads, Grads]:
        """The gradients at `wanted`, and those that reach each root from the others.

        A root's cotangent stands for its whole gradient, so the latter go no further.
        """
        edges = [get_gradient_edge(root) for root in roots]
        for edge, cotangent in zip(edges, cotangents, strict=True):
            self._cotangents[edge.node][edge.output_nr] = cotangent
        with self._recorder.fakes.scratch():
            seeds = [torch.empty_like(cotangent) for cotangent in cotangents]
        hooks = []
        for node in autograd_nodes(roots):
            hooks.append(node.register_prehook(functools.partial(self._before, node)))
            hooks.append(node.register_hook(functools.partial(self._after, node)))
        try:
            # The engine is called directly because `autograd.grad` would switch off the mode that groups the calls.
            with (
                torch.autograd.set_multithreading_enabled(False),
                _no_nan_checks(),
                no_autocast(),
                _Seeds(seeds) as mode,
            ):
                grads = run_engine(
                    tuple(roots), tuple(seeds), False, False, (*wanted, *edges), True, accumulate_grad=False
                )
        finally:
            for hook in hooks:  # the collector cannot see a cycle through a node, and this one holds the real inputs
                hook.remove()
            self._cotangents.clear()
            self._inherited.clear()
        self.site, self.causes = None, []
        self._require_all_or_none(cotangents)
        return grads[: len(wanted)], [None if id(x) in mode.ids else x for x in grads[len(wanted) :]]

    def _before(self, node: Any, grads: Grads) -> Grads:
        cotangents = self._cotangents.get(node, {})
        grads = tuple(cotangents.get(index, grad) for index, grad in enumerate(grads))
        self.site, self._first_op = self._calls.site_of(node), len(self._recorder.ops)
        self.causes = [*(grad for grad in grads if grad is not None), *self._inherited.pop(node, ())]
        if node in self._recorder.history.sees_none:
            self._may_see_none.append([grad for grad in grads if grad is not None])
        return grads

    def _require_all_or_none(self, cotangents: list[torch.Tensor]) -> None:
        """A backward that can tell None from zeros was traced with one set of gradients, and must always get that."""
        name_of = self._recorder.name_of
        dependence = Dependence(name_of(cotangent).name for cotangent in cotangents)
        for op in flat(self._recorder.ops if self._may_see_none else ()):
            dependence.follow(op)
        if any(len({dependence.of(name_of(grad).name) for grad in grads}) > 1 for grads in self._may_see_none):
            raise UnsupportedError(
                "A custom Function with set_materialize_grads(False) has results that lead to different outputs."
            )

    def _after(self, node: Any, results: Grads, _: Grads) -> Grads:
        """Make the data flow show what each result exists for. A custom backward may ignore what it is given."""
        recorder = self._recorder
        with no_function_modes():
            causes = {recorder.name_of(cause).name for cause in self.causes}
            dependence = Dependence(causes)
            for op in flat(recorder.ops[self._first_op :]):
                dependence.follow(op)
            marked = list(results)
            for index, (result, (earlier, _)) in enumerate(zip(results, node.next_functions, strict=True)):  # type: ignore[assignment]
                if result is None:
                    self._inherited[earlier] += self.causes
                    continue
                value = recorder.name_of(result)
                shown = dependence.of(value.name)
                if shown != causes and (isinstance(node, BackwardCFunction) or not shown):
                    marked[index] = self._mark(result, value)
        return tuple(marked)

    def _mark(self, result: torch.Tensor, value: Value) -> torch.Tensor:
        with self._recorder.fakes.scratch():
            marked = result.detach()
            output = self._recorder.define(marked)
        self._recorder.emit(caused_by, (result, *self.causes), output, views={output.name: value.name})
        return marked
