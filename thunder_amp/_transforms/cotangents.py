"""A backward for the case that some outputs have no gradient. As in eager, nothing is computed for those."""

import torch

from thunder_amp._ir import Op, Storages, Trace, Value, eliminate_dead_code
from thunder_amp._torch.storage import strided_zeros

aten = torch.ops.aten


def without_cotangents(backward: Trace, cotangents: set[str], absent: set[str]) -> Trace:
    """Needs a simplified backward trace. Leaves one that does not read `absent`, and gives None where eager would."""
    storages = Storages(backward)
    zero, live = set(absent), cotangents - absent
    real = {x.name for x in backward.args} - absent  # the names that exist at run time
    renames: dict[str, Value] = {}
    ops: list[Op] = []
    for op in backward.ops:
        op = op.renamed(renames)
        missing = [x for x in op.inputs if x.name in zero]
        feeds_on_live = not live.isdisjoint(op.reads) or not live.isdisjoint(storages.groups(op.reads))
        in_place = not storages.mutated.isdisjoint(storages.groups(op.writes) | storages.groups(op.mutates))
        if missing and not feeds_on_live:
            zero.update(op.writes)
            if not in_place or op.keep:
                continue
        elif op.target is aten.add.Tensor and len(missing) == 1 and not op.kwargs and not in_place:
            other = op.args[op.args[0].name in zero]  # autograd is summing two gradients
            if isinstance(other, Value) and other.meta == op.output.meta:
                renames[op.output.name] = other
                continue
        for x in missing:
            if x.name not in real:
                real.add(x.name)
                layout = x.meta.shape, x.meta.strides, x.meta.dtype, x.meta.device
                ops.append(Op.call(strided_zeros, layout, x))
        if feeds_on_live:
            live.update(op.writes, storages.groups(op.mutates) - {Storages.INPUTS})
        real.update(op.writes)
        ops.append(op)
    results = [None if x is None else renames.get(x.name, x) for x in backward.results]
    results = [None if x is None or (x.name in zero and storages.group(x.name) not in live) else x for x in results]
    pruned = backward.derive("", ops, tuple(results))
    return pruned.derive("Removal of unused outputs' gradients", eliminate_dead_code(pruned))
