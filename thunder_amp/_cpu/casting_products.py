"""In training on a small batch, a weight's cast takes as long as its product. One kernel then does both."""

from dataclasses import replace

import torch

from thunder_amp._cache import CachedCasts
from thunder_amp._cpu.small_batch import casting_linear, suits
from thunder_amp._ir import Builder, Flow, Op, Storages, Trace, Value, replaced
from thunder_amp._transforms import Context, Pair, aligned, is_linear, rejoined

aten = torch.ops.aten


def cast_in_products(pair: Pair, context: Context) -> Pair:
    """Needs the weight cache's look-ups. A weight that one small batch meets may then reach its product uncast."""
    if pair.backward is None or Storages.INPUTS in Storages(pair.forward).mutated:
        return pair
    forward, backward = aligned(pair)
    flow, saved = Flow(forward), {x.name for x in forward.results[1]}
    changed: dict[Op, list[Op]] = {}
    for lookup in forward.ops:
        if not isinstance(lookup.target, CachedCasts):
            continue
        requests, copies = list(lookup.target.requests), list(lookup.output)
        for index, copy in enumerate(lookup.output):
            if (found := _only_product(copy, flow, forward)) is None:
                continue
            view, product = found
            build = Builder(forward.namer, product.site, copy.meta.device)
            requests[index] = replace(requests[index], may_be_uncast=True)
            copies[index] = perhaps_uncast = build.like(copy.meta)
            keeps_copy = not saved.isdisjoint((copy.name, view.output.name))
            *bias, x, _ = product.args
            args = x, perhaps_uncast, bias[0] if bias else None, keeps_copy
            build.call(casting_linear, args, (product.output, copy if keeps_copy else None))
            changed |= {view: [], product: [*build.ops, view] if keeps_copy else build.ops}
        if requests != list(lookup.target.requests):
            changed[lookup] = [lookup.from_bsym(target=lookup.target.asking(requests), output=copies)]
    if not changed or backward is None:
        return pair
    return rejoined(
        "Casts of weights in their products", Pair(forward, backward), replaced(forward, changed), backward.ops
    )


def _only_product(copy: Value, flow: Flow, forward: Trace) -> tuple[Op, Op] | None:
    """The transposition of a weight's copy and the product with it, if the forward does nothing else with them."""

    def only_reader(value: Value) -> Op | None:
        readers = [op for op in flow.readers(value) if op is not forward.end]
        return readers[0] if len(readers) == 1 else None

    if (view := only_reader(copy)) is None or view.target is not aten.t.default or len(copy.meta.shape) != 2:
        return None
    product = only_reader(view.output)
    if product is None or not is_linear(product):
        return None
    x, weight = product.args[-2:]
    is_plain = weight.name == view.output.name != x.name and copy.meta.example_shape[1] % 2 == 0
    return (view, product) if is_plain and suits(x, copy) else None
