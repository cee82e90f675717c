"""Takes autocast's casts of weights out of a trace: the weight cache supplies their results."""

from collections import defaultdict
from dataclasses import replace

import torch

from thunder_amp._cache import CachedCasts, Request
from thunder_amp._ir import Op, Storages, Value, map_leaves, without_dead_code
from thunder_amp._transforms.passes import Context, Pair

aten = torch.ops.aten

# Views that show all of a weight, so that viewing its copy costs no more than casting the view.
_WHOLE_VIEWS = {aten.t, aten.transpose, aten.permute, aten.view, aten.reshape, aten.unsqueeze, aten.squeeze}
_WHOLE_VIEWS |= {aten.split, aten.split_with_sizes}


def is_cached(op: Op) -> bool:
    """Whether `op` asks the weight cache. Its subsymbols are the casts that it stands for."""
    return isinstance(op.target, CachedCasts)


def cache_weight_casts(pair: Pair, context: Context) -> Pair:
    """Needs a simplified forward. Leaves one look-up at its top, and one after each write that may reach a weight."""
    trace, weights = pair.forward, context.weights
    storages = Storages(trace)
    handed_out = storages.groups(x.name for x in trace.results[0])
    producers = {name: op for op in trace.ops for name in op.writes}
    ops: list[Op] = []
    # The casts of each look-up, by its position among the ops.
    lookups: dict[int, dict[tuple[str, torch.dtype], Op]] = defaultdict(dict)
    renames: dict[str, Value] = {}
    after_write = 0
    for op in trace.ops:
        chain = _views_of_weight(op, producers, weights)
        if chain is None or op.output.name in storages.mutated | handed_out:
            ops.append(op.renamed(renames))
            if Storages.INPUTS in storages.groups(op.mutates):
                after_write = len(ops)
            continue
        weight, dtype = (chain[0] if chain else op).args[0], op.output.meta.dtype
        position = 0 if weight.name in context.untouched else after_write
        casts = lookups[position]
        if (weight.name, dtype) not in casts:
            copy = op.output  # torch has laid out the cast of a weight with gaps in its own way
            if chain or weight.meta.dense:
                copy = Value(trace.namer.like(f"{weight.name}_{op.output.dtype.shortname()}"), weight.meta.to(dtype))
            casts[weight.name, dtype] = Op.cast(weight, copy, site=op.site, reason=op.reason)
        low = {weight.name: casts[weight.name, dtype].output}
        for view in chain:
            low.update({x.name: Value(trace.namer.numbered(), x.meta.to(dtype)) for x in view.outputs})
            output = map_leaves(lambda x: low[x.name], view.output)  # noqa: B023
            views = {low[name].name: low[base].name for name, base in view.views.items()}
            ops.append(view.renamed(low).from_bsym(output=output, views=views))
        renames[op.output.name] = low[op.args[0].name]
    if not renames:
        return pair
    for earlier, position in enumerate(sorted(lookups)):
        name = trace.namer.numbered("weight_cache")
        ops.insert(position + earlier, _look_up(list(lookups[position].values()), name, context))
    results = map_leaves(lambda x: renames.get(x.name, x), trace.results)
    return Pair(without_dead_code(trace.derive("Weight cache", ops, results)), pair.backward)


def _look_up(casts: list[Op], name: str, context: Context) -> Op:
    weights, copies = [op.args[0] for op in casts], [op.output for op in casts]
    requests = [
        Request(context.weights[weight.name], copy.meta.dtype, is_guarded=not weight.meta.numbers)
        for weight, copy in zip(weights, copies, strict=True)
    ]
    return Op.call(CachedCasts(requests, context.lifetime), weights, copies, name=name, subsymbols=casts)


def _is_whole_view(op: Op) -> bool:
    return getattr(op.target, "overloadpacket", None) in _WHOLE_VIEWS


def _views_of_weight(op: Op, producers: dict[str, Op], weights: dict[str, str]) -> list[Op] | None:
    """If the cache may serve `op`: the views that lead from the weight to its argument."""
    if op.reason is None or not op.reason.may_be_cached:
        return None
    source, result = op.args[0], op.output.meta
    if source.name in weights:
        return []
    chain: list[Op] = []
    while (view := producers.get(source.name)) is not None and _is_whole_view(view):
        chain.insert(0, view)
        source = view.args[0]
    same_layout = replace(op.args[0].meta, dtype=result.dtype) == result
    return chain if source.name in weights and source.meta.dense and same_layout else None
