"""Outputs that are only views of an input or of another output. The epilogue takes them again, from the real tensors.

Autograd then knows them as views, and lets the caller write into them. It would not if one of our nodes made them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._capture.backward import is_custom
from thunder_amp._capture.tensors.history import Edge, autograd_nodes
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._ir import Number, Op, Value, flat
from thunder_amp._torch.autograd import number_of


def _is_plain_view(op: Op) -> bool:
    """One whose other arguments the epilogue knows."""
    has_sizes = all(x.example is not None for x in op.inputs if isinstance(x, Number))
    return op.is_view and isinstance(op.output, Value) and len(op.tensors) == 2 and not op.kwargs and has_sizes


class Aliases:
    def __init__(self, recorder: Recorder, outputs: Sequence[Any], constant: Callable[[Any], str]) -> None:
        self._recorder, self._constant = recorder, constant
        self._outputs = {index: x for index, x in enumerate(outputs) if getattr(x, "grad_fn", None) is not None}
        self._makers = {name: op for op in flat(recorder.ops) for name in op.views}

    def lines(self, variables: Sequence[str]) -> dict[int, str]:
        """By output, in the order in which they must run. `variables` hold the inputs."""
        bases: dict[Edge, tuple[str, str]] = {}  # the name in the trace, and the code
        for source, variable in zip(self._recorder.fakes.inputs.values(), variables, strict=True):
            if source.edge is not None and not source.has_new_history:
                bases[source.edge.node, source.edge.output_nr] = source.value.name, variable
        for index, x in self._outputs.items():
            bases[x.grad_fn, x.output_nr] = self._recorder.name_of(x).name, f"out[{index}]"
        found = {index: code for index, x in self._outputs.items() if (code := self._code(x, bases)) is not None}
        if not found:
            return {}
        # One that the function goes on to use must get that part of its gradient too.
        used = autograd_nodes(x for index, x in self._outputs.items() if index not in found)
        order = sorted(found, key=lambda index: number_of(self._outputs[index].grad_fn))
        return {index: f"out[{index}] = {found[index]}" for index in order if self._outputs[index].grad_fn not in used}

    def _code(self, fake: torch.Tensor, bases: dict[Edge, tuple[str, str]]) -> str | None:
        """Follows the ops and autograd's nodes back together, so that nothing but views lies on the way."""
        name, node, views = self._recorder.name_of(fake).name, fake.grad_fn, []
        while node is not None and not is_custom(node) and (op := self._makers.get(name)) and _is_plain_view(op):
            if len(node.next_functions) != 1:
                return None
            views.append(op)
            name, edge = op.args[0].name, node.next_functions[0]
            if edge in bases:
                base, code = bases[edge]
                for view in reversed(views):
                    code = f"{self._constant(view.target)}({', '.join([code, *map(repr, view.args[1:])])})"
                return code if base == name else None
            node = edge[0]
        return None
