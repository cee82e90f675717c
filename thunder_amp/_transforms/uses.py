"""Which tensors outlive a step's own work, so that the kept buffers can place them apart."""

from thunder_amp._buffers import Use
from thunder_amp._ir import Storages, Trace
from thunder_amp._transforms.passes import Pair


def uses_of(pair: Pair, weights: dict[str, str]) -> dict[str, Use]:
    """The new tensors that the caller gets or that need an ordinary storage, by name."""
    forward, backward = pair
    storages = Storages(forward)
    uses = {storages.base(x.name): Use.RESULT for x in forward.results[0]}
    if backward is not None:
        storages = Storages(backward)
        count = len(backward.ops)
        born = {name: index for index, op in enumerate(backward.ops) for name in op.writes}
        for index, op in enumerate(backward.ops):
            # What outlasts most of the backward, as a tied weight's first gradient does, lies best beside gradients.
            lasting = [base for base in map(storages.base, op.reads) if index - born.get(base, index) > count / 2]
            uses |= {base: Use.GRADIENT for base in lasting if base not in forward.values}
        for source, gradient in zip(forward.args, backward.results, strict=False):
            if gradient is not None:
                uses[storages.base(gradient.name)] = Use.GRADIENT if source.name in weights else Use.RESULT
    for trace in filter(None, pair):
        uses |= dict.fromkeys(_resized(trace), Use.RESULT)  # a storage in the slab cannot grow
    return uses


def _resized(trace: Trace) -> set[str]:
    storages = Storages(trace)
    return {
        storages.base(source)
        for op in trace.ops
        for result, source in op.views.items()
        if source in op.mutates and trace.values[result].meta != trace.values[source].meta
    }
