"""Each layer of a model turns the same attention mask into numbers, and pads it. Once is enough."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from thunder_amp._ir import Op, Storages, Value, map_leaves, without_dead_code
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import is_attention, is_random, schema_of
from thunder_amp._transforms.passes import Context, Pair

_MASKS = ("attn_mask", "attn_bias")


def _mask_of(op: Op) -> Value | None:
    if not is_attention(op.target):
        return None
    names = [argument.name for argument in schema_of(op.target).arguments]
    arguments = {**dict(zip(names, op.args, strict=False)), **op.kwargs}
    return next((x for name in _MASKS if isinstance(x := arguments.get(name), Value)), None)


def _is_repeatable(op: Op) -> bool:
    """Whether the same arguments give the same results."""
    if not isinstance(op.target, OpOverload) or op.target.namespace != "aten" or op.mutates or op.keep:
        return False
    return not is_random(op.target) and "empty" not in op.target.name()


def share_masks(pair: Pair, context: Context) -> Pair:
    """Needs a simplified forward trace. Leaves one whose attention ops take one tensor where their masks are equal."""
    trace = pair.forward
    if len(masks := {op: mask for op in trace.ops if (mask := _mask_of(op)) is not None}) < 2:
        return pair
    storages = Storages(trace)
    handed_out = storages.groups(x.name for x in trace.results[0])

    def is_constant(name: str) -> bool:
        return storages.group(name) not in storages.mutated or storages.base(name) in context.untouched

    firsts: dict[Hashable, Op] = {}
    originals: dict[str, Any] = {}  # for each value that repeats an earlier one

    def described(x: Any) -> Any:
        if isinstance(x, Value):
            return Value, originals.get(x.name, x).name
        return (Tensor, id(x)) if isinstance(x, Tensor) else x

    for op in trace.ops:
        if _is_repeatable(op) and all(map(is_constant, (*op.reads, *op.writes))):
            layouts = [x.meta if isinstance(x, Value) else x.name for x in op.outputs]
            first = firsts.setdefault((op.target, repr(map_leaves(described, (op.args, op.kwargs))), *layouts), op)
            if first is not op:
                originals.update({x.name: y for x, y in zip(op.outputs, first.outputs, strict=True)})

    renames = {
        mask.name: original
        for mask in masks.values()
        if (original := originals.get(mask.name)) is not None
        and handed_out.isdisjoint(storages.groups((mask.name, original.name)))
    }
    if not renames:
        return pair
    ops = [op.renamed(renames) if op in masks else op for op in trace.ops]
    results = map_leaves(lambda x: renames.get(x.name, x), trace.results)
    return Pair(without_dead_code(trace.derive("Sharing of attention masks", ops, results)), pair.backward)
