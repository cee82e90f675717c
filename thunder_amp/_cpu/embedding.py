"""An embedding's gradient is a few rows. They are added where they belong, not to a table of zeros first."""

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._ir import Flow, Op, Storages, Trace, Value, without_dead_code
from thunder_amp._transforms import Context

aten = torch.ops.aten


def add_rows(table: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    indices, rows = indices.reshape(-1), rows.reshape(-1, table.shape[1])
    if padding >= 0:
        rows = _buffers.empty(rows.shape, rows.dtype).copy_(rows).masked_fill_((indices == padding)[:, None], 0)
    return table.index_add_(0, indices, rows)


def embedding_gradient(rows: Tensor, indices: Tensor, count: int, padding: int) -> Tensor:
    return add_rows(_buffers.empty((count, rows.shape[-1]), rows.dtype).zero_(), rows, indices, padding)


def tied_gradient(other: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    """`other`, in float32, plus the embedding's gradient."""
    return add_rows(_buffers.empty(other.shape, rows.dtype).copy_(other), rows, indices, padding)


def add_embedding_rows(trace: Trace, context: Context) -> Trace:
    """Needs a simplified trace. Leaves no dense gradient of an embedding that is only added to another."""
    flow, storages = Flow(trace), Storages(trace)
    changed: dict[Op, Op] = {}
    for op in trace.ops:
        if op.target is not aten.embedding_dense_backward.default or not _is_plain(op):
            continue
        rows, indices, count, padding, _ = op.args
        changed[op] = Op.call(embedding_gradient, (rows, indices, count, padding), op.output, site=op.site)
        add = flow.only_reader(op.output)
        if add is None or add.target is not aten.add.Tensor or add.kwargs or add in changed or len(add.reads) != 2:
            continue
        first, second = add.args
        other = second if first.name == op.output.name else first
        if not isinstance(other, Value) or not other.meta == add.output.meta == op.output.meta:
            continue
        if (maker := flow.maker(other)) is not None and maker.is_cast:
            other = maker.args[0]  # the copy widens it on the way
        if storages.mutated.isdisjoint(storages.groups((other.name, rows.name, indices.name, *op.writes))):
            changed[add] = Op.call(tied_gradient, (other, rows, indices, padding), add.output, site=op.site)
    if not changed:
        return trace
    return without_dead_code(trace.derive("Rows of embeddings", [changed.get(op, op) for op in trace.ops]))


def _is_plain(op: Op) -> bool:
    meta, scales_by_frequency = op.output.meta, op.args[4]
    is_large = meta.nbytes >= _buffers.LEAST_BYTES
    return meta.device.type == "cpu" and meta.dtype is torch.float32 and is_large and not scales_by_frequency
