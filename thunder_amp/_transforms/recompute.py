"""Saves less for the backward: what a fused kernel can work out from other saved values, it does."""

import torch

from thunder_amp._ir import Flow, Op, Storages, Trace, Value
from thunder_amp._torch.overloads import is_pointwise
from thunder_amp._transforms.passes import Context, Pair, aligned, rejoined

# A value is tiny beside one that has this many times its bytes.
_TINY = 64


def _is_light_work(op: Op, freely: bool) -> bool:
    is_norm = op.target is torch.ops.aten.native_layer_norm.default
    return op.is_cast or is_pointwise(op.target) or (freely and is_norm)


def _read_by_unfused(backward: Trace, context: Context, results: set[str]) -> set[str]:
    """`results` and what unfused ops read, also through views. To work one of them out would take a kernel."""
    names = set(results)
    for op in reversed(backward.ops):
        needs_memory = not names.isdisjoint(op.writes) if op.is_view else not context.select(op)
        if needs_memory:
            names.update(op.reads)
    return names


def recompute_cheap_values(pair: Pair, context: Context) -> Pair:
    """Needs simplified traces. Leaves a pair that saves a subset of the memory, and computes the same values."""
    forward, backward = aligned(pair)
    if backward is None:
        return pair
    outputs, saved = forward.results
    freely = any(map(context.is_slow, forward.ops))  # then it may even cost kernels of its own
    storages = Storages(forward)
    wanted_whole = {x.name for x in backward.results if x is not None}
    if not freely:
        wanted_whole = _read_by_unfused(backward, context, wanted_whole)
    callers = storages.groups(x.name for x in outputs) | {Storages.INPUTS}  # who may write into them at any time
    kept_anyway = storages.groups(wanted_whole) | storages.mutated | callers

    saved_names = {x.name for x in saved}
    available = {name for name in saved_names if storages.group(name) not in storages.mutated}
    available |= {x.name for x in forward.args if not isinstance(x, Value)}
    flow, values = Flow(forward), forward.values

    def is_worth_saving(value: object, op: Op) -> bool:
        """Whether it is the forward's own and tiny beside what `op` makes of it, as a batch norm's factors are."""
        if not (freely and isinstance(value, Value)) or storages.group(value.name) in storages.mutated | callers:
            return False
        return any(isinstance(x, Value) and x.meta.nbytes > _TINY * value.meta.nbytes for x in op.outputs)

    def leads_to_saved(value: Value) -> bool:
        """Whether it is saved, or a value that depends on it alone is."""
        followers = [op for op in flow.readers(value) if is_cheap(op) and len(op.tensors) == 2]
        return value.name in saved_names or any(leads_to_saved(x) for op in followers for x in op.outputs)

    def is_cheap(op: Op) -> bool:
        return op.is_view or (context.select(op) is not None and _is_light_work(op, freely))

    def widens(op: Op) -> bool:
        """Saving the narrow source of such a cast is better than saving its result."""
        if not (op.is_cast and op.args[0].meta.nbytes < op.output.meta.nbytes and leads_to_saved(op.output)):
            return False
        return storages.group(op.args[0].name) not in storages.mutated | callers

    if freely:  # a saved view keeps all of its base alive, as attention's queries keep the keys and the values
        narrow_sources = [op.args[0].name for op in forward.ops if is_cheap(op) and widens(op)]
        held = (*narrow_sources, *available)
        available |= {storages.base(name) for name in held if storages.group(name) not in callers}

    replayable: list[Op] = []
    for op in forward.ops:
        if not is_cheap(op):
            continue
        if storages.groups(op.writes) & kept_anyway and not saved_names.isdisjoint(op.writes):
            continue
        has_inputs = all(name in available or is_worth_saving(values.get(name), op) for name in op.reads)
        if (has_inputs or widens(op)) and storages.mutated.isdisjoint(storages.groups(op.writes)):
            replayable.append(op)
            available.update(op.writes)
    return rejoined("Recomputation in the backward", Pair(forward, backward), forward.ops, [*replayable, *backward.ops])
