"""For passes: looking up who makes and who reads a value, and writing new lines."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._ir.ops import Op
from thunder_amp._ir.sites import Site
from thunder_amp._ir.trace import Trace
from thunder_amp._ir.values import Names, Number, Size, TensorMeta, Value
from thunder_amp._torch.pytree import tree_leaves


class Flow:
    """The edges of a trace. The return statement counts as a reader."""

    def __init__(self, trace: Trace) -> None:
        self._makers = {name: op for op in trace.ops for name in op.writes}
        self._readers: dict[str, list[Op]] = defaultdict(list)
        for op in trace.bound_symbols:
            for name in op.reads:
                self._readers[name].append(op)

    def maker(self, value: Any) -> Op | None:
        return self._makers.get(value.name) if isinstance(value, Value) else None

    def readers(self, value: Value) -> list[Op]:
        return self._readers.get(value.name, [])

    def only_reader(self, value: Value) -> Op | None:
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 else None


def size_product(*sizes: Size) -> Size:
    """An int, unless one of them varies."""
    constant = 1
    numbers = []
    for size in sizes:
        if isinstance(size, Number):
            numbers.append(size)
        else:
            constant *= size
    if not numbers:
        return constant
    if len(numbers) == 1 and constant == 1:
        return numbers[0]
    example: int | None = constant
    for number in numbers:
        example = None if example is None or number.example is None else example * number.example
    factors = [f"({number.name})" for number in numbers]
    code = "*".join(factors if constant == 1 else [str(constant), *factors])
    return Number(code, tuple(sorted({symbol for number in numbers for symbol in number.symbols})), example)


def dense_meta(
    shape: Sequence[Size], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> TensorMeta:
    """Laid out without gaps. `order` lists the dimensions from the outermost in, and is contiguous by default."""
    order = range(len(shape)) if order is None else order
    strides = {dim: size_product(*(shape[inner] for inner in order[index + 1 :])) for index, dim in enumerate(order)}
    return TensorMeta(tuple(shape), tuple(strides[dim] for dim in range(len(shape))), dtype, device)


class Builder:
    """Writes the lines that replace one torch call. New tensors are contiguous."""

    def __init__(self, names: Names, site: Site, device: torch.device) -> None:
        self.ops: list[Op] = []
        self.names, self._site, self._device = names, site, device

    def value(self, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        return self.like(dense_meta(shape, dtype, self._device))

    def like(self, meta: TensorMeta) -> Value:
        return Value(self.names.numbered(), meta)

    def call(self, target: Callable[..., Any], args: Sequence[Any], output: Any, **more: Any) -> Any:
        self.ops.append(Op.call(target, args, output, site=self._site, **more))
        return output

    def view(self, target: Callable[..., Any], args: Sequence[Any], output: Value) -> Value:
        self.call(target, args, output, views={output.name: args[0].name})
        return output

    def reshape(self, source: Value, shape: Sequence[Size]) -> Value:
        if source.meta.shape == tuple(shape):
            return source
        return self.view(torch.ops.aten.reshape.default, (source, list(shape)), self.value(shape, source.meta.dtype))

    def transposed(self, matrix: Value) -> Value:
        meta = matrix.meta
        flipped = TensorMeta(meta.shape[::-1], meta.strides[::-1], meta.dtype, meta.device)
        return self.view(torch.ops.aten.t.default, (matrix,), self.like(flipped))

    def cast(self, source: Value, dtype: torch.dtype) -> Value:
        if source.meta.dtype is dtype:
            return source
        output = self.like(source.meta.to(dtype))
        self.ops.append(Op.cast(source, output, site=self._site))
        return output

    def pointwise(self, target: Callable[..., Any], *args: Any, dtype: torch.dtype | None = None) -> Value:
        """The result has the dtype of the last tensor among `args`, unless one is given."""
        tensors = [x.meta for x in tree_leaves(args) if isinstance(x, Value)]
        columns = itertools.zip_longest(*(meta.shape[::-1] for meta in tensors), fillvalue=1)
        shape = [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]
        output: Value = self.call(target, args, self.value(shape, dtype or tensors[-1].dtype))
        return output

    def reduce(self, target: Callable[..., Any], source: Value, dim: int) -> Value:
        shape = [1 if index == dim else size for index, size in enumerate(source.meta.shape)]
        output: Value = self.call(target, (source, [dim], True), self.value(shape, source.meta.dtype))
        return output


def in_dependency_order(ops: Sequence[Op]) -> list[Op]:
    """The same order, except that an op is pulled up where an earlier one reads its result. Such ops must be pure."""
    makers = {name: op for op in ops for name in op.writes}
    placed: dict[Op, None] = {}

    def place(op: Op) -> None:
        for name in op.reads:
            if (maker := makers.get(name)) is not None and maker is not op and maker not in placed:
                place(maker)
        placed[op] = None

    for op in ops:
        place(op)
    return list(placed)


def replaced(trace: Trace, replacements: dict[Op, list[Op]]) -> list[Op]:
    """The trace's ops, with each of these giving way to its new lines."""
    return [new for op in trace.ops for new in replacements.get(op, [op])]
