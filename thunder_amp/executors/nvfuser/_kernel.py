"""A region's FusionDefinition, and the work on the host before and after it runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from torch import Tensor

from thunder_amp._ir import leaves
from thunder_amp._torch.copy_on_write import sparing_marks
from thunder_amp._torch.storage import reinterpret, shares_memory, storage_of
from thunder_amp.executors.nvfuser._define import define
from thunder_amp.executors.nvfuser._lower import PrimCall, lower
from thunder_amp.executors.nvfuser._operands import WithRoundedOperands
from thunder_amp.executors.nvfuser._sizes import evaluator, is_symbolic

_VIEWS = {PrimIDs.RESHAPE, PrimIDs.SLICE, PrimIDs.TRANSPOSE, PrimIDs.SQUEEZE, PrimIDs.SHALLOW_COPY}
_MOST_REMEMBERED = 1024

Launch = Callable[..., Sequence[Tensor]]


class Kernel:
    """Called with tensors laid out as `inputs` are. nvFuser may need several launches for it."""

    def __init__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        expected = [node.meta["val"] for node in leaves(graph.graph.output_node().args)]
        run = WithRoundedOperands(graph).run
        # A decomposition may choose another dtype for a result than the op itself.
        steps, results, assertions = lower(
            lambda *args: [y.to(x.dtype) for x, y in zip(expected, run(*args), strict=True)], inputs
        )
        # A fusion cannot stop at an assertion. So it returns the flag, and torch's kernel asserts that.
        flags, self._messages = [flag for flag, _ in assertions], [message for _, message in assertions]
        outputs = [*zip(results, expected, strict=True), *zip(flags, flags, strict=True)]
        steps, sources = _without_views_of_inputs(steps, inputs)
        steps, read = _needed(steps, [*results, *flags])
        sources = [(tensor, position) for tensor, position in sources if id(tensor) in read]
        sizes = list({x.node.expr: x for step in steps for x in step.reads() if is_symbolic(x)}.values())
        self.fusion = define([tensor for tensor, _ in sources], sizes, steps, outputs)

        self._positions = [position for _, position in sources]
        views = [
            (i, tensor.shape, tensor.stride(), tensor.storage_offset() - inputs[position].storage_offset())
            for i, (tensor, position) in enumerate(sources)
            if tensor is not inputs[position]
        ]
        self._views, self._sizes = evaluator(views, inputs), evaluator(sizes, inputs)
        self._strides = evaluator([tensor.stride() for tensor in expected], inputs)
        self._device = expected[0].device.index
        self._conforming: set[Hashable] = set()  # the sizes for which its results have needed no work

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        tensors = [args[position] for position in self._positions]
        for i, shape, strides, offset in self._views(args):
            tensors[i] = reinterpret(tensors[i], shape, strides, offset)
        results: list[Tensor] = self.fusion.execute([*tensors, *self._sizes(args)], device=self._device)
        for message in reversed(self._messages):
            torch.ops.aten._assert_async.msg(results.pop(), message)

        # Where a result needs no arithmetic, nvFuser returns a view of an input or of another result.
        seen = {storage_of(tensor) for tensor in tensors}
        conform = True
        for i, strides in enumerate(self._strides(args)):
            storage = storage_of(results[i])
            if storage in seen or results[i].stride() != strides:
                results[i], conform = _with_strides(results[i], strides, copy=storage in seen), False
            seen.add(storage)
        if conform:
            if len(self._conforming) >= _MOST_REMEMBERED:
                self._conforming.clear()
            self._conforming.add(_sizes_of(args))
        return results

    def shortcut(self, usual: Launch, examples: Sequence[Tensor], sizes: Sequence[int]) -> Launch:
        """Straight to nvFuser's C++, if a call has shown that its results need no work. The device is the inputs'."""
        first = [*examples, *sizes]
        if _sizes_of(first) not in self._conforming or not self._positions:
            return usual
        execute: Callable[[Sequence[Any]], list[Tensor]] = self.fusion.fec.execute
        positions, count, messages = self._positions, len(examples), self._messages[::-1]
        views, scalars = self._views(first), self._sizes(first)

        def launch(*args: Any) -> Sequence[Tensor]:
            tensors = [args[position] for position in positions]
            for i, shape, strides, offset in views:
                tensors[i] = reinterpret(tensors[i], shape, strides, offset)
            tensors += scalars
            results = execute(tensors)
            for message in messages:
                torch.ops.aten._assert_async.msg(results.pop(), message)
            return results

        def pass_on(*args: Any) -> Sequence[Tensor]:
            return execute(args[:count])

        takes_them_as_they_are = positions == list(range(count)) and not (views or scalars or messages)
        return sparing_marks(pass_on if takes_them_as_they_are else launch, examples)


def _sizes_of(args: Sequence[Any]) -> Hashable:
    return tuple([x.shape if isinstance(x, Tensor) else x for x in args])


def _without_views_of_inputs(
    steps: list[PrimCall], inputs: Sequence[Any]
) -> tuple[list[PrimCall], list[tuple[Tensor, int]]]:
    """The other steps, and the inputs and their views, each with the position of its input.

    On the host a view is free. Inside a fusion, a reshape or a slice often makes nvFuser split the kernel.
    """
    sources = {id(x): (x, position) for position, x in enumerate(inputs) if isinstance(x, Tensor)}
    rest = []
    for step in steps:
        if step.prim in _VIEWS and id(step.args[0]) in sources and shares_memory(step.out, step.args[0]):
            sources[id(step.out)] = step.out, sources[id(step.args[0])][1]
        else:
            rest.append(step)
    return rest, list(sources.values())


def _needed(steps: Sequence[PrimCall], results: Sequence[Tensor]) -> tuple[list[PrimCall], set[int]]:
    """The steps that the results depend on, and the ids of all that those read."""
    read = {id(result) for result in results}
    kept = []
    for step in reversed(steps):
        if id(step.out) in read:
            kept.append(step)
            read.update(id(x) for x in step.reads() if isinstance(x, Tensor))
    return kept[::-1], read


def _with_strides(tensor: Tensor, strides: Sequence[int], *, copy: bool) -> Tensor:
    # The stride of a dimension of size 1 moves no element.
    if not copy and all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    result = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result[once].copy_(tensor[once])
    return result
