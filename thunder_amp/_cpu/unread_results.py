"""Ops that give more than is read of them: a batch norm's statistics, and the indices of a max pooling."""

import torch

from thunder_amp._ir import Flow, Op
from thunder_amp._transforms import Context, Pair

aten = torch.ops.aten


def _first_result_only(op: Op) -> Op:
    if op.target is aten.native_batch_norm.default:
        return op.from_bsym(output=(op.output[0], None, None))
    return Op.call(aten.max_pool2d.default, op.args, op.output[0], op.kwargs, site=op.site)


def drop_unread_results(pair: Pair, context: Context) -> Pair:
    """Needs a simplified forward. Batch norm and max pooling can be fused where only their first result is read."""
    flow = Flow(pair.forward)
    changed = {}
    for op in pair.forward.ops:
        if op.target in (aten.native_batch_norm.default, aten.max_pool2d_with_indices.default) and not op.mutates:
            first, *others = op.output
            if first.meta.device.type == "cpu" and not any(map(flow.readers, others)):
                changed[op] = _first_result_only(op)
    ops = [changed.get(op, op) for op in pair.forward.ops]
    return Pair(pair.forward.derive("Removal of unread results", ops), pair.backward) if changed else pair
