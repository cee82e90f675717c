"""A piece of the backward for the case that some of the gradients that it takes do not exist."""

import torch

from thunder_amp._ir import Op, Storages, Trace, Value, eliminate_dead_code
from thunder_amp._torch.storage import strided_zeros

aten = torch.ops.aten


def without_gradients(piece: Trace, absent: set[str]) -> Trace:
    """Leaves a trace that does not read `absent`.

    Every op of a piece depends on the same outputs, so eager would run them all. It leaves a missing term out of a
    sum, and gives any other formula zeros.
    """
    storages = Storages(piece)
    absent = set(absent)
    renames: dict[str, Value] = {}
    ops: list[Op] = []

    def make_zeros(user: Op) -> None:
        for x in user.inputs:
            if isinstance(x, Value) and x.name in absent:
                absent.remove(x.name)
                ops.append(Op.call(strided_zeros, (x.meta.shape, x.meta.strides, x.meta.dtype, x.meta.device), x))

    for op in piece.ops:
        op = op.renamed(renames)
        if op.target is aten.add.Tensor and not op.kwargs and op.output.name not in storages.mutated:
            terms = [x for x in op.args if not (isinstance(x, Value) and x.name in absent)]
            if len(terms) == 1 and isinstance(terms[0], Value) and terms[0].meta == op.output.meta:
                renames[op.output.name] = terms[0]
                continue
        make_zeros(op)
        ops.append(op)
    results = [renames.get(x.name, x) for x in piece.results]
    pruned = piece.derive("", ops, tuple(None if x.name in absent else x for x in results))
    return pruned.derive("Removal of unused outputs' gradients", eliminate_dead_code(pruned))
