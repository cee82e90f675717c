"""A batch of products with one and the same matrix is a single product.

Torch's `matmul` leaves it a batch when the input is sliced, as a decoder's last position is, and the batched
kernel then copies the whole matrix.
"""

from dataclasses import replace

import torch

from thunder_amp._ir import (
    Builder,
    Flow,
    Op,
    Storages,
    TensorMeta,
    Trace,
    Value,
    replaced,
    size_product,
    without_dead_code,
)
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten

_REPEATING = (aten.expand.default, aten.reshape.default, aten.unsqueeze.default)


def is_linear(op: Op) -> bool:
    """Whether it is a product of two matrices, with at most a bias that has one number for each column."""
    if op.target not in (aten.mm.default, aten.addmm.default) or op.kwargs:
        return False
    return all(bias.meta.shape == op.output.meta.shape[1:] for bias in op.args[:-2])


def fold_batched_products(trace: Trace, context: Context) -> Trace:
    """Needs a simplified trace. Leaves no `bmm` whose second operand is a matrix, expanded."""
    flow, storages = Flow(trace), Storages(trace)
    replacements: dict[Op, list[Op]] = {}
    for op in trace.ops:
        if op.target is not aten.bmm.default or (matrix := _repeated_matrix(op.args[1], flow)) is None:
            continue
        if op.output.name in storages.mutated or not op.output.meta.contiguous:
            continue
        (batch, rows, inner), columns = op.args[0].meta.shape, matrix.meta.shape[1]
        if (folded := _folded(op.args[0])) is None:
            continue
        build = Builder(trace.namer, op.site, matrix.meta.device)
        left = build.view(aten.reshape.default, (op.args[0], [size_product(batch, rows), inner]), build.like(folded))
        result = build.call(aten.mm.default, (left, matrix), build.value([folded.shape[0], columns], folded.dtype))
        build.view(aten.reshape.default, (result, list(op.output.meta.shape)), op.output)
        replacements[op] = build.ops
    if not replacements:
        return trace
    return without_dead_code(trace.derive("Folding of batched products", replaced(trace, replacements)))


def _repeated_matrix(operand: Value, flow: Flow) -> Value | None:
    last = operand.meta.shape[1:], operand.meta.strides[1:]
    while (view := flow.maker(operand)) is not None and view.target in _REPEATING and view.is_view:
        operand = view.args[0]
        if (operand.meta.shape, operand.meta.strides) == last:
            return operand
    return None


def _folded(batch: Value) -> TensorMeta | None:
    """The batch as one matrix in the same memory."""
    (count, rows, inner), (outer_stride, row_stride, inner_stride) = batch.meta.shape, batch.meta.strides
    if rows == 1:
        row_stride = outer_stride
    elif count != 1 and not batch.meta.contiguous:
        return None
    return replace(batch.meta, shape=(size_product(count, rows), inner), strides=(row_stride, inner_stride))
