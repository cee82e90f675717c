"""Records the backward by running torch's engine on the fakes. It is cut at each output, where the caller's joins."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from thunder_amp._capture.dependence import Dependence, caused_by, or_zeros
from thunder_amp._capture.tensors.calls import Calls
from thunder_amp._capture.tensors.history import Edge, Grads, autograd_nodes
from thunder_amp._capture.tensors.opaque import OpaqueFunction
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Site, Value, flat
from thunder_amp._torch.autograd import class_of, run_engine
from thunder_amp._torch.dispatch import TorchDispatchMode, no_autocast, no_function_modes

aten = torch.ops.aten


class Arrival(NamedTuple):
    """What a backward brings to an input or an output."""

    gradient: Value | None = None
    outputs: frozenset[int] = frozenset()  # that lead there past no other output, with a gradient or with None


def _no_nan_checks() -> torch.autograd.set_detect_anomaly:
    return torch.autograd.set_detect_anomaly(False)  # fakes have no values


class _IgnoringSeeds(TorchDispatchMode):
    """The engine wants a gradient for each root. These stand for none: a sum with one is the other term."""

    def __init__(self, seeds: list[torch.Tensor]) -> None:
        super().__init__()
        self.ids = set(map(id, seeds))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if operator is aten.add.Tensor and len(terms := [x for x in args[:2] if id(x) not in self.ids]) == 1:
            return terms[0]
        with no_function_modes():
            return operator(*args, **(kwargs or {}))


class BackwardRecorder:
    def __init__(self, recorder: Recorder, calls: Calls) -> None:
        self._recorder, self._calls = recorder, calls
        self.site: Site | None = None  # of the call whose node is running
        self.causes: list[torch.Tensor] = []  # the gradients that made it run
        self._cotangents: dict[Edge, torch.Tensor] = {}
        self._by_name: dict[str, torch.Tensor] = {}  # the cotangents
        self._dependence, self._followed = Dependence(()), 0  # on the cotangents, of so many ops
        # The cotangents of the roots that lead to each node and each edge, if only by None. No way passes a root.
        self._reaching: dict[Any, set[str]] = defaultdict(set)

    def record(
        self, outputs: dict[int, torch.Tensor], cotangents: list[torch.Tensor], wanted: list[GradientEdge]
    ) -> tuple[list[Arrival], list[Arrival]]:
        """What arrives at `wanted`, and at each of the differentiable `outputs` from the others.

        An output's cotangent stands for its whole gradient, so the latter go no further.
        """
        roots = list(outputs.values())
        edges = [get_gradient_edge(root) for root in roots]
        self._cotangents = {(edge.node, edge.output_nr): x for edge, x in zip(edges, cotangents, strict=True)}
        self._by_name = {self._recorder.name_of(x).name: x for x in cotangents}
        self._dependence = Dependence(self._by_name)
        with self._recorder.fakes.scratch():
            seeds = [torch.empty_like(cotangent) for cotangent in cotangents]
        hooks = []
        for node in autograd_nodes(roots):
            hooks.append(node.register_prehook(functools.partial(self._before, node)))
            hooks.append(node.register_hook(functools.partial(self._after, node)))
        try:
            # The engine is called directly because `autograd.grad` would switch off the mode that groups the calls.
            with _no_nan_checks(), no_autocast(), _IgnoringSeeds(seeds) as mode:
                grads = run_engine(
                    tuple(roots), tuple(seeds), False, False, (*wanted, *edges), True, accumulate_grad=False
                )
            places = dict(zip(self._by_name, outputs, strict=True))
            arrivals = [
                Arrival(
                    None if id(grad) in mode.ids else self._recorder.name_of(grad),
                    frozenset(places[name] for name in self._reaching[edge.node, edge.output_nr]),
                )
                for grad, edge in zip(grads, (*wanted, *edges), strict=True)
            ]
        finally:
            for hook in hooks:  # the collector cannot see a cycle through a node, and this one holds the real inputs
                hook.remove()
            self._cotangents.clear()
            self._reaching.clear()
        self.site, self.causes = None, []
        return arrivals[: len(wanted)], arrivals[len(wanted) :]

    def _behind(self, *grads: torch.Tensor) -> frozenset[str]:
        """The cotangents that these are computed from, or are marked to exist for."""
        for op in flat(self._recorder.ops[self._followed :]):
            self._dependence.follow(op)
        self._followed = len(self._recorder.ops)
        return self._dependence.of(*(self._recorder.name_of(grad).name for grad in grads))

    def _before(self, node: Any, grads: Grads) -> Grads:
        self.site, reaching = self._calls.site_of(node), self._reaching[node]
        grads = list(grads)
        with no_function_modes():
            for index in range(len(grads)):
                if (cotangent := self._cotangents.get((node, index))) is not None:
                    grads[index] = cotangent
                    reaching.update(self._behind(cotangent))
                else:
                    reaching.update(self._reaching.get((node, index), ()))
            self.causes = [grad for grad in grads if grad is not None]
            return tuple(self._enter_custom(node, grads) if is_custom(node) else grads)

    def _enter_custom(self, node: Any, grads: Grads) -> Grads:
        """Torch's own formulas turn None into None, but a custom backward runs whenever its node is reached."""
        given = self.causes
        causes = [*given, *(self._by_name[name] for name in sorted(self._reaching[node] - self._behind(*given)))]
        if node not in self._recorder.history.sees_none and given:
            grads = [None if grad is None else self._mark(or_zeros, grad, causes) for grad in grads]
            self.causes = [grad for grad in grads if grad is not None]
            return grads
        # One that can tell None from zeros is traced with one set of gradients, and must always get that.
        if len(set(map(self._behind, given))) > 1:
            raise UnsupportedError(
                "A custom Function with set_materialize_grads(False) has results that lead to different outputs."
            )
        self.causes = [self._mark(or_zeros, causes[0], causes)]
        return grads

    def _after(self, node: Any, results: Grads, _: Grads) -> Grads:
        """Make the data flow show what each result exists for. A backward may ignore what it is given."""
        reaching, marked = self._reaching[node], list(results)
        with no_function_modes():
            for index, (result, edge) in enumerate(zip(results, node.next_functions, strict=True)):
                self._reaching[edge].update(reaching)
                if result is not None:
                    shown = self._behind(result)
                    if not shown or (shown != reaching and is_custom(node)):
                        marked[index] = self._mark(caused_by, result, self.causes)
        return tuple(marked)

    def _mark(self, mark: Callable[..., Any], grad: torch.Tensor, causes: list[torch.Tensor]) -> torch.Tensor:
        recorder = self._recorder
        with recorder.fakes.scratch():
            marked = grad.detach()
            output = recorder.define(marked)
        recorder.emit(mark, (grad, *causes), output, views={output.name: recorder.name_of(grad).name})
        return marked


def is_custom(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and class_of(node) is not OpaqueFunction
