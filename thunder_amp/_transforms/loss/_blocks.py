"""The output layer and its loss, a block of classes at a time, so that the logits are never whole.

Each loop's body is a trace of its own, finished like any other. The backward works its block's logits out again.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._ir import Builder, Named, Names, Number, Op, Trace, Value
from thunder_amp._transforms.loss import _rows, _softmax
from thunder_amp._transforms.loss._match import Consumer, Layer
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten

# The logits in one block: on the CPU what its last cache holds with ease, on a GPU enough to hide the launches.
BLOCK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
_LEAST_WIDTH = 256


def block_width(layer: Layer) -> int | None:
    """None if the logits are too few to be worth a second product."""
    meta = layer.product.output.meta
    wanted = BLOCK_ELEMENTS.get(meta.device.type, math.inf)
    if 2 * meta.numel < wanted:
        return None
    count, classes = max(math.ceil(meta.numel / wanted), 2), meta.example_shape[1]
    width = math.ceil(classes / count / _LEAST_WIDTH) * _LEAST_WIDTH
    while classes % width == 1:  # a symbolic size is never 1, so that last block would need kernels of its own
        width += _LEAST_WIDTH
    return width


@dataclass(eq=False)
class _Loop:
    """Calls `body` with each block of its arguments, and then with the block's width and the other sizes."""

    body: Callable[..., Sequence[Any]]
    dims: Sequence[int | None]  # for each tensor argument, the dimension that runs over the classes
    classes: int
    width: int

    def _run(self, args: Sequence[Any]) -> Iterator[tuple[int, int, Sequence[Any]]]:
        tensors, sizes = args[: len(self.dims)], args[len(self.dims) :]
        for start in range(0, self.classes, self.width):
            width = min(self.width, self.classes - start)
            blocks = [
                x if dim is None else x.narrow(dim, start, width) for x, dim in zip(tensors, self.dims, strict=True)
            ]
            yield start, width, self.body(*blocks, width, *sizes)


class StatisticsLoop(_Loop):
    """Each result has a column for each block."""

    def __call__(self, *args: Any) -> list[Tensor]:
        by_block = [statistics for _, _, statistics in self._run(args)]
        return [torch.cat(columns, 1) for columns in zip(*by_block, strict=True)]


@dataclass(eq=False)
class GradientLoop(_Loop):
    """For each result the body gives the block's part of it, or the two factors of that."""

    result_dims: Sequence[int | None] = ()  # as `dims`. A result that has none is summed over the classes.

    def __call__(self, *args: Any) -> list[Tensor]:
        totals: list[Tensor] = []
        for start, width, parts in self._run(args):
            totals = totals or list(map(self._whole, parts, self.result_dims))
            for total, part, dim in zip(totals, parts, self.result_dims, strict=True):
                if dim is None:
                    _add(total, part, is_first=start == 0)
                elif len(part) == 2:
                    torch.mm(*part, out=total.narrow(dim, start, width))
                else:
                    total.narrow(dim, start, width).copy_(*part)
            dtypes = [part[0].dtype for part in parts]
            del parts, part  # before the next block is made
        return list(map(_cast, totals, dtypes))

    def _whole(self, part: Sequence[Tensor], dim: int | None) -> Tensor:
        shape = [part[0].shape[0], part[-1].shape[1]]
        if dim is None:
            return _like(part[0], shape, torch.float32)
        shape[dim] = self.classes
        return _like(part[0], shape, part[0].dtype)


def _add(total: Tensor, part: Sequence[Tensor], is_first: bool) -> None:
    if len(part) == 2 and _multiplies_into_float32(part[0]):
        torch.addmm(total, part[0], part[1], total.dtype, beta=0 if is_first else 1, out=total)
        return
    summand = torch.mm(*part) if len(part) == 2 else part[0]
    if is_first:
        total.copy_(summand)
    else:
        total.add_(_cast(summand, total.dtype) if total.is_cpu else summand)


def _multiplies_into_float32(factor: Tensor) -> bool:
    """Whether cuBLAS can add the product of two such matrices to a float32 one, which spares two passes over that."""
    if torch.version.hip or factor.itemsize != 2 or torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return _capability(factor.device) >= (8, 0)


_capability = functools.cache(torch.cuda.get_device_capability)


def _like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _buffers.empty(shape, dtype) if tensor.is_cpu else tensor.new_empty(shape, dtype=dtype)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else _like(tensor, tensor.shape, dtype).copy_(tensor)


class _LoopBody:
    """Builds a loop's body. Its parameters stand for values of the outer trace, or for blocks of them."""

    def __init__(self, layer: Layer, names: Names, width: int) -> None:
        product = layer.product
        self.build = Builder(names, product.site, product.output.meta.device)
        self._names, self._classes, self._width = names, product.output.meta.example_shape[1], width
        name = names.like("width")
        self.width = Number(name, (name,), width)
        self._outer: list[Value] = []
        self._inner: list[Value] = []
        self._dims: list[int | None] = []
        *bias, x, weight = product.args
        operands = [*(self.take(b, 0) for b in bias), self.take(x), self.take(weight, 1)]
        shape = x.meta.shape[0], self.width
        self.logits = self.build.call(
            aten.addmm.default if bias else aten.mm.default, operands, self.build.value(shape, x.meta.dtype)
        )

    def take(self, value: Value, dim: int | None = None) -> Value:
        shape = tuple(self.width if index == dim else size for index, size in enumerate(value.meta.shape))
        self._outer.append(value)
        self._dims.append(dim)
        self._inner.append(self.build.like(replace(value.meta, shape=shape)))
        return self._inner[-1]

    def loop(self, kind: Any, results: Sequence[Any], context: Context, **more: Any) -> tuple[Any, list[Any]]:
        """The loop, and the arguments to call it with."""
        symbols = {symbol for x in self._outer for number in x.meta.numbers for symbol in number.symbols}
        sizes = [Number(symbol, (symbol,)) for symbol in sorted(symbols)]
        inputs: list[Named] = [*self._inner, self.width, *sizes]
        body = Trace("block", inputs, self.build.ops, tuple(results), self._names, "Fusion of the loss")
        loop = kind(context.compile(body, context), self._dims, self._classes, self._width, **more)
        return loop, [*self._outer, *sizes]


def statistics(
    build: Builder, layer: Layer, width: int, columns: Value, target: Value, with_sum: bool, context: Context
) -> list[Value]:
    """As `_softmax.statistics`."""
    body = _LoopBody(layer, build.names, width)
    parts = _softmax.statistics(body.build, body.logits, body.take(columns, 0), body.take(target), with_sum)
    loop, args = body.loop(StatisticsLoop, parts, context)
    count = math.ceil(loop.classes / width)
    outputs = [build.value((part.meta.shape[0], count), part.meta.dtype) for part in parts]
    build.call(loop, args, outputs, name=build.names.numbered("blocked_softmax"))
    return _rows.merged_blocks(build, *outputs)


def gradients(
    build: Builder,
    layer: Layer,
    width: int,
    columns: Value,
    rows: _softmax.RowGradients,
    rounding: _softmax.RoundingDtypes,
    context: Context,
) -> dict[Op, list[Op]]:
    """Writes a loop that gives what the consumers of the logits' gradient gave. Returns what becomes of those ops."""
    body = _LoopBody(layer, build.names, width)
    inner_rows = _softmax.RowGradients(*(body.take(x) for x in rows if x is not None))
    gradient = _softmax.gradient(body.build, body.logits, body.take(columns, 0), inner_rows, rounding)
    parts, dims = zip(*(_consume(body, consumer, gradient) for consumer in layer.consumers), strict=True)
    outputs = []
    replacements: dict[Op, list[Op]] = {}
    for op, _, _ in layer.consumers:
        old, after = op.output.meta, Builder(build.names, op.site, op.output.meta.device)
        outputs.append(build.value(old.shape if op.target is aten.mm.default else (1, old.shape[-1]), old.dtype))
        after.view(aten.reshape.default, (outputs[-1], list(old.shape)), op.output)
        replacements[op] = after.ops
    loop, args = body.loop(GradientLoop, parts, context, result_dims=dims)
    build.call(loop, args, outputs, name=build.names.numbered("blocked_softmax_backward"))
    return replacements


def _consume(body: _LoopBody, consumer: Consumer, gradient: Value) -> tuple[tuple[Value, ...], int | None]:
    """A consumer's result for one block, or its factors, and its dimension that runs over the classes."""
    build, (op, position, transposed) = body.build, consumer
    if op.target is not aten.mm.default:
        return (build.reduce(aten.sum.dim_IntList, gradient, 0),), 1
    other = body.take(op.args[1 - position], position if consumer.sums_classes else None)
    ours = build.transposed(gradient) if transposed else gradient
    left, right = (other, ours) if position else (ours, other)
    dim = None if consumer.sums_classes else position
    if gradient.meta.device.type == "cuda":  # cuBLAS writes where the result belongs; the CPU's passes choose a kernel
        return (left, right), dim
    result = build.value((left.meta.shape[0], right.meta.shape[1]), gradient.meta.dtype)
    return (build.call(aten.mm.default, (left, right), result),), dim
