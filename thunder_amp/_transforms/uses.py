"""Which tensors outlive a step's own work, so that the kept buffers can place them apart."""

from thunder_amp._buffers import Use
from thunder_amp._ir import Storages
from thunder_amp._transforms.passes import Pair


def uses_of(pair: Pair, weights: dict[str, str]) -> dict[str, Use]:
    """The new tensors that the caller gets, by name."""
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
    return uses
