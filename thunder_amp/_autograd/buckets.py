"""Where to pause a long backward, so that autograd gets the weights' gradients that are complete."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from thunder_amp._ir import Op
from thunder_amp._torch.dispatch import OpOverload

aten = torch.ops.aten

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution_backward)
# With fewer bytes of gradients in all, one more autograd node would cost more than it gains.
_LEAST_TO_CUT = 8 << 20
# The upper bound is DDP's default bucket.
_SMALLEST, _LARGEST, _BUCKETS = 2 << 20, 25 << 20, 8


def is_product(op: Op) -> bool:
    """Or another op that no kernel takes in, so that its arguments lie in memory."""
    return not isinstance(op.target, OpOverload) or op.target.overloadpacket in _PRODUCTS


def _stretches(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """The ops from one product up to the next. Fused kernels end at products anyway."""
    stretch: list[Op] = []
    for op in ops:
        if stretch and is_product(op):
            yield stretch
            stretch = []
        stretch.append(op)
    yield stretch


class Buckets:
    def __init__(self, gradient_bytes: Mapping[str, int], readers: Mapping[str, Sequence[Op]]) -> None:
        """`gradient_bytes` has the weights' gradients, and `readers` the ops that read each value, by name."""
        self._bytes, self._readers = gradient_bytes, readers
        total = sum(gradient_bytes.values())
        self._size = max(_SMALLEST, min(total // _BUCKETS, _LARGEST)) if total >= _LEAST_TO_CUT else float("inf")

    def split(self, ops: Sequence[Op]) -> list[list[Op]]:
        buckets: list[list[Op]] = [[]]
        filled = 0
        *stretches, last = _stretches(ops)
        for stretch in stretches:
            filled += sum(self._bytes.get(name, 0) for op in stretch for name in op.writes)
            if filled < self._size:
                buckets[-1] += stretch
                continue
            early = self._finishing(stretch)
            buckets[-1] += [op for op in stretch if op in early]
            buckets.append([op for op in stretch if op not in early])
            filled = 0
        buckets[-1] += last
        return buckets

    def _finishing(self, stretch: list[Op]) -> set[Op]:
        """The product, and the ops that only finish gradients. The others fuse better with what follows."""
        if any(op.keep or op.mutates for op in stretch[1:]):
            return set(stretch)
        ends: set[Op] = set()
        for op in reversed(stretch[1:]):
            if all(ends.issuperset(self._readers.get(name, ())) for name in op.writes):
                ends.add(op)
        early, postponed = {stretch[0]}, set[str]()
        for op in stretch[1:]:
            if op in ends and postponed.isdisjoint(op.reads):
                early.add(op)
            else:
                postponed.update(op.writes)
        return early
