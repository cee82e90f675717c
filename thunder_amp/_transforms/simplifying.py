"""From torch calls to a flat list of ATen ops, with nothing done twice or in place that need not be."""

from collections.abc import Iterable
from typing import Any

import torch

from thunder_amp._ir import Handle, Op, Storages, Trace, Value, without_dead_code
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import out_of_place, schema_of
from thunder_amp._torch.pytree import tree_map
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten

# These fail unless memory is laid out as the fake tensors said. `reshape` gives the same view, or else a copy.
_STRICT_VIEWS = (aten.view.default, aten._unsafe_view.default)
_PERMUTING = (aten.t.default, aten.transpose.int, aten.permute.default)
_RESHAPING = (aten.reshape.default, aten.expand.default, *_PERMUTING)
# Other pointwise ops lay out their result as their first argument is.
ALWAYS_CONTIGUOUS = (aten.masked_fill, aten.mvlgamma)


def simplify(trace: Trace, context: Context) -> Trace:
    """Needs a trace with autocast's casts. Leaves one whose ops all have a target."""
    trace = without_dead_code(_flatten(trace))
    trace = _write_out_of_place(trace)
    trace = _share_casts(trace, context.weights)
    trace = _loosen_views(trace)
    ops = shorten_views(map(_without_empty_operands, trace.ops))
    return without_dead_code(trace.derive("Lowering to ATen ops", ops))


def _flatten(trace: Trace) -> Trace:
    ops = [op for call in trace.ops for op in (call.subsymbols if call.target is None else [call])]
    assert not any(op.is_wanted_cast for op in ops), "the autocast transform has not run"
    return trace.derive("Flattening of torch calls", ops)


def _loosen_views(trace: Trace) -> Trace:
    """A copy does as well as a view, unless something is written into that memory."""
    storages = Storages(trace)
    ops = [
        Op.call(aten.reshape.default, op.args, op.output, site=op.site, views=op.views)
        if op.target in _STRICT_VIEWS and storages.group(op.output.name) not in storages.mutated
        else op
        for op in trace.ops
    ]
    return trace.derive("Reshapes for views", ops)


def _without_empty_operands(op: Op) -> Op:
    """A cache of keys and values starts as `torch.tensor([])`, which `cat` skips and no kernel can take."""
    if op.target is not aten.cat.default:
        return op
    tensors = [x for x in op.args[0] if x.meta.shape != (0,) or x.meta.dtype is not op.output.meta.dtype]
    is_one_left = len(tensors) == 1 and len(op.args[0]) > 1
    if not is_one_left or not op.output.meta.contiguous or tensors[0].meta.dtype is not op.output.meta.dtype:
        return op
    return Op.call(aten.clone.default, tensors, op.output, {"memory_format": torch.contiguous_format}, site=op.site)


def shorten_views(ops: Iterable[Op]) -> list[Op]:
    """Composites and their gradients are full of views that undo each other, and each costs a call."""
    views: dict[str, Op] = {}
    renames: dict[str, Value] = {}
    shortened = []
    for op in ops:
        op = op.renamed(renames)
        if op.target in _RESHAPING and op.is_view:
            source = op.args[0]
            if (inner := views.get(source.name)) is not None:  # a view of a view
                earlier = inner.args[0]
                if inner.target is op.target is aten.reshape.default and earlier.meta.contiguous:
                    op, source = op.renamed({source.name: earlier}), earlier
                elif inner.target in _PERMUTING and op.target in _PERMUTING:
                    source = earlier
            if source.meta == op.output.meta:
                renames[op.output.name] = source  # the op stays, in case the trace returns its result
            views[op.output.name] = op
        shortened.append(op)
    return shortened


def _functional_twin(op: Op) -> Any:
    """The operator that returns what `op` writes into its first argument, if it returns just that."""
    if not isinstance(op.target, OpOverload) or op.keep or len(op.mutates) != 1:
        return None
    name, first = op.target.overloadpacket.__name__, op.args[0]
    if not isinstance(first, Value) or not first.meta.dense:
        return None
    twin = out_of_place(op.target)
    if twin is None or torch.Tag.pointwise not in twin.tags or schema_of(twin).is_mutable:
        return None
    if twin.overloadpacket is aten.copy or (twin.overloadpacket in ALWAYS_CONTIGUOUS and not first.meta.contiguous):
        return None
    # The result of an in-place op keeps the first argument's dtype and layout, whatever the others are.
    others = [x.meta for x in op.inputs[1:] if isinstance(x, Value)]
    agree = all(meta.dtype in (first.meta.dtype, torch.bool) for meta in others)
    same_layout = all(meta.strides == first.meta.strides or meta.numel < first.meta.numel for meta in others)
    is_comparison = name in ("eq_", "ne_", "lt_", "le_", "gt_", "ge_") or name.startswith("logical_")
    return twin if agree and same_layout and first.meta.dtype.is_floating_point and not is_comparison else None


def _write_out_of_place(trace: Trace) -> Trace:
    """An in-place op whose old value nobody can see again makes a new tensor instead, and so can be fused."""
    storages, ops = Storages(trace), trace.ops
    born = {name: index for index, op in enumerate(ops) for name in op.writes}
    last_read = {name: index for index, op in enumerate(trace.bound_symbols) for name in op.reads}
    # The live autograd graph of an opaque call must notice a write into what it has saved.
    taped = storages.groups(x.name for op in ops if any(isinstance(y, Handle) for y in op.outputs) for x in op.tensors)
    members: dict[str, list[str]] = {}
    for name in born:
        members.setdefault(storages.group(name), []).append(name)
    for index, op in enumerate(ops):
        if (twin := _functional_twin(op)) is None or (group := storages.group(op.mutates[0])) == Storages.INPUTS:
            continue
        if group in taped:
            continue
        whole = op.args[0].meta.numel == trace.values[group].meta.numel
        if whole and not any(born[name] < index < last_read.get(name, -1) for name in members[group]):
            ops[index] = Op.call(twin, op.args, op.output, op.kwargs, site=op.site)
    return trace.derive("Writes out of place", ops)


def _share_casts(trace: Trace, weights: dict[str, str]) -> Trace:
    """Autocast casts a tensor for each use. Once is enough while it does not change."""
    storages = Storages(trace)
    handed_out = storages.groups(x.name for x in trace.results[0]) if isinstance(trace.results[0], tuple) else set()
    first: dict[tuple[str, torch.dtype], Value] = {}
    renames: dict[str, Value] = {}
    ops = []
    for op in trace.ops:
        op = op.renamed(renames)
        if op.mutates:
            changed = storages.groups(op.mutates)
            first = {key: value for key, value in first.items() if storages.group(key[0]) not in changed}
        elif op.reason is not None and op.output.name not in storages.mutated | handed_out:
            source = op.args[0].name
            # With the cache off, the user has asked for a cast of a weight at each use.
            if op.reason.cache_enabled or storages.base(source) not in weights:
                if (shared := first.setdefault((source, op.output.meta.dtype), op.output)) is not op.output:
                    renames[op.output.name] = shared
                    continue
        ops.append(op)
    results = tree_map(lambda x: x if x is None else renames.get(x.name, x), trace.results)
    return trace.derive("Sharing of casts", ops, results)
