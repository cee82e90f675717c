"""Autograd makes a gradient a leaf's `.grad` without a copy. Two that overlap would then accumulate into each other."""

from collections import defaultdict

import torch

from thunder_amp._ir import Op, Trace, Value
from thunder_amp._transforms.passes import Context, Pair

aten = torch.ops.aten


def _identities(backward: Trace) -> dict[str, set[tuple[str, str]]]:
    """The tensors that each value may turn out to be: their bases and their own names."""
    identities = {name: {(name, name)} for name in backward.values}
    for op in backward.ops:
        for view, source in op.views.items():
            identities[view] = {(base, view) for base, _ in identities[source]}
        if op.target is aten.add.Tensor:  # it is one of its terms, if no gradient comes for the other
            terms = (x for x in op.args if isinstance(x, Value) and x.meta == op.output.meta)
            identities[op.output.name].update(*(identities[x.name] for x in terms))
    return identities


def separate_gradients(pair: Pair, context: Context) -> Pair:
    """Needs a simplified backward. Where gradients are views of the same elements, all but one become copies.

    Autograd itself copies a tensor that is returned twice, and one with gaps.
    """
    if (backward := pair.backward) is None:
        return pair
    identities = _identities(backward)
    sharing: dict[str, dict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for x in backward.results:
        if x is not None and x.meta.dense:
            for base, name in sorted(identities[x.name]):
                sharing[base][name].append(x)
    overlapping: dict[str, Value] = {}
    for base, by_name in sharing.items():
        *smaller, largest = sorted(by_name.values(), key=lambda alike: alike[0].meta.nbytes)
        # The parts of a `cat`'s gradient lie side by side, and so add up to no more than the whole.
        if sum(alike[0].meta.nbytes for alike in (*smaller, largest)) > backward.values[base].meta.nbytes:
            overlapping.update({x.name: x for alike in smaller for x in alike})
    if not overlapping:
        return pair
    copies = {name: Value(backward.namer.numbered(), x.meta) for name, x in overlapping.items()}
    clones = [Op.call(aten.clone.default, (x,), copies[name]) for name, x in overlapping.items()]
    results = tuple(None if x is None else copies.get(x.name, x) for x in backward.results)
    return Pair(pair.forward, backward.derive("Separation of gradients", [*backward.ops, *clones], results))
