"""Loops over parts of the logits, so that they are never whole. A loop's body is a trace, finished like any other."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._ir import Builder, Named, Names, Number, Trace, Value
from thunder_amp._transforms.loss._match import Consumer, Layer
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten

ROWS, CLASSES = 0, 1  # the dimensions of the logits
_CACHED_ELEMENTS = 1 << 18

# The start and the size of each part of a dimension, given its length.
Spans = Callable[[int], Iterable[tuple[int, int]]]


@dataclass(eq=False)
class _Loop:
    """Calls `body` with each part of its arguments, and then with the part's size and the other sizes."""

    body: Callable[..., Sequence[Any]]
    dims: Sequence[int | None]  # for each tensor argument, the dimension that is divided
    spans: Spans

    def _length(self, args: Sequence[Any]) -> int:
        return next(int(x.shape[dim]) for x, dim in zip(args, self.dims, strict=False) if dim is not None)

    def _run(self, args: Sequence[Any]) -> Iterator[tuple[int, int, Sequence[Any]]]:
        tensors, sizes = args[: len(self.dims)], args[len(self.dims) :]
        for start, size in self.spans(self._length(args)):
            parts = [
                x if dim is None else x.narrow(dim, start, size) for x, dim in zip(tensors, self.dims, strict=True)
            ]
            yield start, size, self.body(*parts, size, *sizes)


class ColumnsLoop(_Loop):
    """Each result has a column for each part."""

    def __call__(self, *args: Any) -> list[Tensor]:
        by_part = [results for _, _, results in self._run(args)]
        return [torch.cat(columns, 1) for columns in zip(*by_part, strict=True)]


@dataclass(eq=False)
class AssemblingLoop(_Loop):
    """For each result the body gives the part's share of it, or the two factors of that."""

    result_dims: Sequence[int | None] = ()  # as `dims`. A result that has none is summed over the parts.

    def __call__(self, *args: Any) -> list[Tensor]:
        totals: list[Tensor] = []
        for start, size, shares in self._run(args):
            totals = totals or list(map(functools.partial(_whole, self._length(args)), shares, self.result_dims))
            for total, share, dim in zip(totals, shares, self.result_dims, strict=True):
                if dim is None:
                    _add(total, share, is_first=start == 0)
                elif len(share) == 2:
                    torch.mm(*share, out=total.narrow(dim, start, size))
                else:
                    total.narrow(dim, start, size).copy_(*share)
            dtypes = [share[0].dtype for share in shares]
            del shares, share  # before the next part is made
        return list(map(_cast, totals, dtypes))


def _whole(length: int, share: Sequence[Tensor], dim: int | None) -> Tensor:
    shape = [share[0].shape[0], share[-1].shape[1]]
    if dim is None:
        return _empty(share[0], shape, torch.float32)
    shape[dim] = length
    return _empty(share[0], shape, share[0].dtype)


def _add(total: Tensor, share: Sequence[Tensor], is_first: bool) -> None:
    if len(share) == 2 and _multiplies_into_float32(share[0]):
        torch.addmm(total, share[0], share[1], total.dtype, beta=0 if is_first else 1, out=total)
        return
    summand = torch.mm(*share) if len(share) == 2 else share[0]
    if is_first:
        total.copy_(summand)
    elif total.is_cpu:  # there `add_` would first widen all of the summand, into new memory
        for ours, theirs in zip(*(x.flatten().split(_CACHED_ELEMENTS) for x in (total, summand)), strict=True):
            ours.add_(_cast(theirs, total.dtype))
    else:
        total.add_(summand)


def _multiplies_into_float32(factor: Tensor) -> bool:
    """Whether cuBLAS can add the product of two such matrices to a float32 one, which spares two passes over that."""
    if torch.version.hip or factor.itemsize != 2 or torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return _capability(factor.device) >= (8, 0)


_capability = functools.cache(torch.cuda.get_device_capability)


def _empty(beside: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _buffers.empty(shape, dtype) if beside.is_cpu else beside.new_empty(shape, dtype=dtype)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else _empty(tensor, tensor.shape, dtype).copy_(tensor)


class LoopBody:
    """Builds a loop's body. Its parameters stand for values of the outer trace, or for parts of them."""

    def __init__(self, layer: Layer, names: Names, divided: int, spans: Spans) -> None:
        product, whole = layer.product, layer.product.output.meta
        self.build = Builder(names, product.site, whole.device)
        self._names, self._divided, self._spans = names, divided, spans
        name = names.like("height" if divided == ROWS else "width")
        self._size = Number(name, (name,), next(iter(spans(whole.example_shape[divided])))[1])
        self._outer: list[Value] = []
        self._inner: list[Value] = []
        self._dims: list[int | None] = []
        *bias, x, weight = product.args
        self._x, self._weight = self.take(x, rows=0), self.take(weight, classes=1)
        operands = [*(self.take(b, classes=0) for b in bias), self._x, self._weight]
        shape = self._x.meta.shape[0], self._weight.meta.shape[1]
        self.logits = self.build.call(
            aten.addmm.default if bias else aten.mm.default, operands, self.build.value(shape, x.meta.dtype)
        )

    def take(self, value: Value, rows: int | None = None, classes: int | None = None) -> Value:
        """`rows` and `classes` say which of its dimensions run along those of the logits."""
        dim = rows if self._divided == ROWS else classes
        shape = tuple(self._size if index == dim else size for index, size in enumerate(value.meta.shape))
        self._outer.append(value)
        self._dims.append(dim)
        self._inner.append(self.build.like(replace(value.meta, shape=shape)))
        return self._inner[-1]

    def consume(self, consumer: Consumer, gradient: Value) -> tuple[tuple[Value, ...], int | None]:
        """A consumer's result for one part, or its factors, and its dimension that is divided."""
        build, position, transposed = self.build, consumer.position, consumer.transposed
        is_summed = consumer.sums_classes == (self._divided == CLASSES)
        if not consumer.is_product:
            return (build.reduce(aten.sum.dim_IntList, gradient, 0),), None if is_summed else 1
        other = self._other_factor(consumer)
        ours = build.transposed(gradient) if transposed else gradient
        left, right = (other, ours) if position else (ours, other)
        dim = None if is_summed else position
        # cuBLAS writes where the result belongs; the CPU's passes choose a kernel.
        if gradient.meta.device.type == "cuda":
            return (left, right), dim
        result = build.value((left.meta.shape[0], right.meta.shape[1]), gradient.meta.dtype)
        return (build.call(aten.mm.default, (left, right), result),), dim

    def _other_factor(self, consumer: Consumer) -> Value:
        if consumer.foreign is not None:  # only in blocks
            return self.take(consumer.foreign, classes=consumer.position if consumer.sums_classes else None)
        own = self._weight if consumer.sums_classes else self._x
        return own if consumer.transposed else self.build.transposed(own)

    def loop(self, kind: Any, results: Sequence[Any], context: Context, **more: Any) -> tuple[Any, list[Any]]:
        """The loop, and the arguments to call it with."""
        symbols = {symbol for x in self._outer for number in x.meta.numbers for symbol in number.symbols}
        sizes = [Number(symbol, (symbol,)) for symbol in sorted(symbols)]
        inputs: list[Named] = [*self._inner, self._size, *sizes]
        body = Trace("part", inputs, self.build.ops, tuple(results), self._names, "Fusion of the loss")
        return kind(context.compile(body, context), self._dims, self._spans, **more), [*self._outer, *sizes]


def consumer_results(build: Builder, layer: Layer) -> list[Value]:
    """A matrix for a loop to give for each consumer of the logits' gradient."""
    results = [(consumer.op.output.meta, consumer.is_product) for consumer in layer.consumers]
    return [build.value(meta.shape if is_product else (1, meta.shape[-1]), meta.dtype) for meta, is_product in results]
