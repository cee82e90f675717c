"""A compiled region: one FusionDefinition for each layout of its inputs, and results laid out as eager's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._guards import detect_fake_mode

from thunder_amp.executors.nvfuser._define import define, is_symbolic, thunders_executor
from thunder_amp.executors.nvfuser._lower import Step, lower
from thunder_amp.executors.nvfuser._prims import Unsupported

# Torch's own sympy functions, as plain Python.
_OPERATORS = {
    "FloorDiv": operator.floordiv,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": float,
    "Max": max,
    "Min": min,
}


class Region:
    def __init__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        shape_env = getattr(detect_fake_mode(list(inputs)), "shape_env", None)
        guards = len(shape_env.guards) if shape_env else 0
        steps, self._results = lower(graph, inputs)
        if shape_env and len(shape_env.guards) > guards:
            raise Unsupported(f"it would hold only where {shape_env.guards[-1].expr}")
        self._steps, read = _needed(steps, self._results)
        self._tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and id(x) in read}
        self._sizes = list(dict.fromkeys(x.node.expr for s in self._steps for x in s.reads() if is_symbolic(x)))
        self._size_values = _evaluator(self._sizes, inputs)

        expected = [node.meta["val"] for node in graph.graph.output_node().args[0]]
        self._stride_orders = [_stride_order(tensor) for tensor in expected]
        self._strides = _evaluator([[_expression(s) for s in tensor.stride()] for tensor in expected], inputs)
        self._device = expected[0].device.index
        self._layout = thunders_executor().compute_contiguity
        self.fusions: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        tensors = [args[i] for i in self._tensors]
        layouts = tuple([self._layout(tensor.shape, tensor.stride()) for tensor in tensors])
        fusion = self.fusions.get(layouts)
        if fusion is None:
            inputs = list(zip(self._tensors.values(), layouts, strict=True))
            outputs = list(zip(self._results, self._stride_orders, strict=True))
            fusion = self.fusions[layouts] = define(inputs, self._sizes, self._steps, outputs)
        results = fusion.execute([*tensors, *self._size_values(args)], device=self._device)

        # Where a result needs no arithmetic, nvFuser returns a view of an input or of another result.
        seen = {tensor.untyped_storage()._cdata for tensor in tensors}
        for i, strides in enumerate(self._strides(args)):
            result = results[i]
            storage = result.untyped_storage()._cdata
            if storage in seen or result.stride() != tuple(strides):
                results[i] = _with_strides(result, strides, copy=storage in seen)
            seen.add(storage)
        return results


def _needed(steps: Sequence[Step], results: Sequence[Tensor]) -> tuple[list[Step], set[int]]:
    """The steps that the results depend on, and the ids of all that those read."""
    read = {id(result) for result in results}
    kept = []
    for step in reversed(steps):
        if id(step.out) in read:
            kept.append(step)
            read.update(id(x) for x in step.reads() if isinstance(x, Tensor))
    return kept[::-1], read


def _stride_order(tensor: Tensor) -> list[int]:
    """Each dimension's rank among the strides, from 0 for the innermost."""
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in tensor.stride()]
    innermost_first = sorted(range(tensor.ndim), key=lambda dim: (strides[dim], -dim))
    return [innermost_first.index(dim) for dim in range(tensor.ndim)]


def _with_strides(tensor: Tensor, strides: Sequence[int], *, copy: bool) -> Tensor:
    # The stride of a dimension of size 1 moves no element.
    if not copy and all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result[once].copy_(tensor[once])
    return result


def _expression(size: Any) -> Any:
    return size.node.expr if is_symbolic(size) else int(size)


def _evaluator(expressions: list[Any], inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """A function from a call's arguments to the values of `expressions`, which are sizes or lists of them."""
    places: dict[Any, tuple[int, int | None]] = {}
    for i, x in enumerate(inputs):
        for dim, size in enumerate(x.shape) if isinstance(x, Tensor) else [(None, x)]:
            if is_symbolic(size):
                places.setdefault(size.node.expr, (i, dim))
    if not places:
        return lambda args: expressions
    # A size such as 2*s0 is an argument as a whole: s0 itself may be the size of no input.
    names = {size: sympy.Dummy(integer=True, positive=True) for size in places}

    def substitute(value: Any) -> Any:
        if isinstance(value, list):
            return [substitute(item) for item in value]
        value = sympy.sympify(value).xreplace(names).subs(names)
        if not value.free_symbols <= set(names.values()):
            raise Unsupported(f"the size {value} does not follow from its inputs")
        return value

    function = sympy.lambdify(list(names.values()), substitute(expressions), modules=[_OPERATORS, "math"])
    return lambda args: function(*[args[i] if dim is None else args[i].shape[dim] for i, dim in places.values()])
