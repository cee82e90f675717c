"""The output layer and its loss, a block of classes at a time. The backward works each block's logits out again."""

import functools
import math

from thunder_amp._ir import Builder, Value
from thunder_amp._transforms.loss import _rows, _softmax
from thunder_amp._transforms.loss._loops import CLASSES, AssemblingLoop, ColumnsLoop, LoopBody, consumer_results
from thunder_amp._transforms.loss._match import Layer
from thunder_amp._transforms.passes import Context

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


def _blocks(width: int, classes: int) -> list[tuple[int, int]]:
    return [(start, min(width, classes - start)) for start in range(0, classes, width)]


def statistics(
    build: Builder, layer: Layer, width: int, columns: Value, target: Value, with_sum: bool, context: Context
) -> list[Value]:
    """As `_softmax.statistics`."""
    body = LoopBody(layer, build.names, CLASSES, functools.partial(_blocks, width))
    parts = _softmax.statistics(body.build, body.logits, body.take(columns, classes=0), body.take(target), with_sum)
    loop, args = body.loop(ColumnsLoop, parts, context)
    count = math.ceil(columns.meta.numel / width)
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
) -> list[Value]:
    """The results of the consumers of the logits' gradient."""
    body = LoopBody(layer, build.names, CLASSES, functools.partial(_blocks, width))
    inner_rows = _softmax.RowGradients(*(body.take(x) for x in rows if x is not None))
    gradient = _softmax.gradient(body.build, body.logits, body.take(columns, classes=0), inner_rows, rounding)
    shares, dims = zip(*(body.consume(consumer, gradient) for consumer in layer.consumers), strict=True)
    outputs = consumer_results(build, layer)
    loop, args = body.loop(AssemblingLoop, shares, context, result_dims=dims)
    build.call(loop, args, outputs, name=build.names.numbered("blocked_softmax_backward"))
    return outputs
