"""Saves less for the backward: what a fused kernel can work out from other saved values, it does."""

from collections.abc import Callable

import torch

from thunder_amp._ir import Named, Op, Storages, Trace, Value, eliminate_dead_code


def _is_cheap(op: Op, freely: bool) -> bool:
    is_norm = op.target is torch.ops.aten.native_layer_norm.default
    return op.is_cast or torch.Tag.pointwise in getattr(op.target, "tags", ()) or (freely and is_norm)


def recompute_cheap_values(
    forward: Trace, backward: Trace, fusible: Callable[[Op], bool], *, freely: bool
) -> tuple[Trace, Trace]:
    """Needs simplified traces. Leaves a pair that saves a subset of the memory, and computes the same values.

    `freely` allows extra kernels for it, for a trace whose time goes into its matrix products.
    """
    outputs, saved = forward.results
    saved_inputs, own_inputs = backward.args[: len(saved)], backward.args[len(saved) :]
    # Shared and cached casts were renamed in the forward alone.
    renames = {old.name: new for old, new in zip(saved_inputs, saved, strict=True) if old.name != new.name}
    ops = [op.renamed(renames) for op in backward.ops]
    storages = Storages(forward)
    # A value that an unfused op reads would need a kernel of its own.
    wanted_whole = {x.name for x in backward.results if x is not None}
    for op in () if freely else reversed(ops):
        if not wanted_whole.isdisjoint(op.writes) if op.is_view else not fusible(op):
            wanted_whole.update(op.reads)
    callers = storages.groups(x.name for x in outputs) | {Storages.INPUTS}  # who may write into them at any time
    kept_anyway = storages.groups(wanted_whole) | storages.mutated | callers

    saved_names = {x.name for x in saved}
    available = {name for name in saved_names if storages.group(name) not in storages.mutated}
    available |= {x.name for x in forward.args if not isinstance(x, Value)}
    replayable: list[Op] = []
    for op in forward.ops:
        if not (op.is_view or (fusible(op) and _is_cheap(op, freely))):
            continue
        if storages.groups(op.writes) & kept_anyway and not saved_names.isdisjoint(op.writes):
            continue
        # Saving the narrow source of a cast is better than saving its result.
        widens = op.is_cast and op.args[0].meta.nbytes < op.output.meta.nbytes and op.output.name in saved_names
        widens = widens and storages.group(op.args[0].name) not in storages.mutated | callers
        if (available.issuperset(op.reads) or widens) and storages.mutated.isdisjoint(storages.groups(op.writes)):
            replayable.append(op)
            available.update(op.writes)

    results = tuple(None if x is None else renames.get(x.name, x) for x in backward.results)
    ops = eliminate_dead_code(
        backward.derive("", [*replayable, *ops], results, [*forward.values.values(), *own_inputs])
    )
    made = {name for op in ops for name in op.writes}
    read = [name for op in ops for name in op.reads] + [x.name for x in results if x is not None]
    read += [x.name for x in saved if not isinstance(x, Value)]
    read += [symbol for op in ops for x in op.tensors for number in x.meta.numbers for symbol in number.symbols]
    still_saved: list[Named] = [
        forward.values[name] for name in dict.fromkeys(read) if name in forward.values and name not in made
    ]
    made_by = "Recomputation in the backward"
    forward = forward.derive(made_by, forward.ops, (outputs, tuple(still_saved)))
    return forward, backward.derive(made_by, ops, results, [*still_saved, *own_inputs])
