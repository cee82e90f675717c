"""Autograd makes a gradient a leaf's `.grad` without a copy. Two that overlap would then accumulate into each other."""

import math
from collections import defaultdict
from dataclasses import replace

import torch

from thunder_amp._ir import Number, Op, Trace, Value, leaves, map_leaves
from thunder_amp._transforms.passes import Context, Pair
from thunder_amp._unobserved import plain_tensors

aten = torch.ops.aten

# The views that lead from a base to a tensor: each op, and the name of its result.
Chain = tuple[tuple[Op, str], ...]


def separate_gradients(pair: Pair, context: Context) -> Pair:
    """Needs a simplified backward. Where gradients are views of the same elements, all but one become copies.

    Autograd itself copies a tensor that is returned twice, and one with gaps.
    """
    if (backward := pair.backward) is None:
        return pair
    origins = _origins(backward)
    sharing: dict[str, dict[Chain, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for x in backward.results:
        if x is not None and x.meta.dense:
            for base, chain in origins[x.name]:
                sharing[base][chain].append(x)
    overlapping = {x.name: x for base, views in sharing.items() for x in _overlapping(backward.values[base], views)}
    if not overlapping:
        return pair
    copies = {name: Value(backward.namer.numbered(), x.meta) for name, x in overlapping.items()}
    clones = [Op.call(aten.clone.default, (x,), copies[name]) for name, x in overlapping.items()]
    results = tuple(None if x is None else copies.get(x.name, x) for x in backward.results)
    return Pair(pair.forward, backward.derive("Separation of gradients", [*backward.ops, *clones], results))


def _origins(backward: Trace) -> dict[str, list[tuple[str, Chain]]]:
    """For each value, the bases that it may turn out to lie in."""
    origins: dict[str, list[tuple[str, Chain]]] = {name: [(name, ())] for name in backward.values}
    for op in backward.ops:
        for view, source in op.views.items():
            origins[view] = [(base, (*chain, (op, view))) for base, chain in origins[source]]
        if op.target is aten.add.Tensor:  # it is one of its terms, if no gradient comes for the other
            terms = [x for x in op.args if isinstance(x, Value) and x.meta == op.output.meta]
            origins[op.output.name] += dict.fromkeys(origin for x in terms for origin in origins[x.name])
    return origins


def _overlapping(base: Value, views: dict[Chain, list[Value]]) -> list[Value]:
    """Those to copy, so that the rest lie side by side, as the parts of a `cat`'s gradient do."""
    if len(views) < 2:
        return []
    spans = {chain: _span(base, chain) for chain in views}
    to_copy: list[Value] = []
    reached = 0.0
    for chain in sorted(views, key=lambda chain: (spans[chain][0], -spans[chain][1])):
        if spans[chain][0] < reached:
            to_copy += views[chain]
        else:
            reached = spans[chain][1]
    return to_copy


def _span(base: Value, chain: Chain) -> tuple[float, float]:
    """The first byte of a dense view and the one after its last, for the sizes that were traced."""
    others = [*base.meta.numbers, *(x for op, _ in chain for x in op.inputs[1:])]
    are_known = all(isinstance(x, Number) and x.example is not None for x in others)
    if not (are_known and base.meta.strided and all(op.is_view for op, _ in chain)):
        return 0, math.inf
    with plain_tensors():
        tensor = replace(base.meta, device=torch.device("meta")).example()
        for op, name in chain:
            args, kwargs = map_leaves(lambda x: x.example if isinstance(x, Number) else x, (op.args[1:], op.kwargs))
            views = zip(leaves(op.output), leaves(op.target(tensor, *args, **kwargs)), strict=True)  # type: ignore[misc]
            tensor = next(view for x, view in views if x is not None and x.name == name)
        start = int(tensor.storage_offset()) * tensor.itemsize
        return start, start + tensor.nbytes
