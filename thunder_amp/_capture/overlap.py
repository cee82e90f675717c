"""A write into one input may change any other, for all that a pass knows. A guard rules that out where it pays."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.tensors.fakes import Input
from thunder_amp._ir import Storages, Trace, flat
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.storage import address_of

# A storage that can be resized is a whole allocation. Any other may be a part of some larger block of memory.
_is_whole = UntypedStorage.resizable
_storage = Tensor.untyped_storage


def lie_apart(written: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether it is sure that a write into one of `written` changes none of `others`."""
    targets, storages = [*map(_storage, written)], [*map(_storage, others)]
    if not all(map(_is_whole, targets)):
        return False
    if all(map(_is_whole, storages)):
        return set(targets).isdisjoint(storages)
    ends = {start: start + storage.nbytes() for start, storage in zip(map(address_of, written), targets, strict=True)}
    # A storage that overlaps a whole allocation begins inside it: after an odd number of the bounds.
    bounds = sorted([*ends, *ends.values()])
    places = map(bisect.bisect, itertools.repeat(bounds), map(address_of, others))
    return set(places).isdisjoint(range(1, len(bounds), 2))


def _holds_integers(source: Input) -> bool:
    """Bools count too."""
    dtype = source.value.meta.dtype
    return not (dtype.is_floating_point or dtype.is_complex)


def _is_ordinary(source: Input) -> bool:
    return type(source.real) in (Tensor, torch.nn.Parameter) and source.value.meta.strided


def guard_untouched(
    forward: Trace, inputs: Sequence[Input], weights: Mapping[str, str], guards: Guards
) -> frozenset[str]:
    """The inputs that are read after a write into others, and that a guard now shows not to change by it.

    Only weights that autocast casts are considered, and tensors of integers or bools, of which masks are made.
    """
    ops = list(flat(forward.ops))
    storages, by_name = Storages(forward.derive("", ops)), {x.value.name: x for x in inputs}
    written: dict[str, Input] = {}
    read: set[str] = set()
    for op in ops:
        if written:
            bases = by_name.keys() & map(storages.base, op.reads)
            read |= {name for name in bases if _holds_integers(by_name[name])}
            if op.is_wanted_cast:
                read |= bases & weights.keys()
        written.update({name: by_name[name] for name in map(storages.base, op.mutates) if name in by_name})
    others = {name: x for name, x in by_name.items() if name in read and name not in written}
    sides = [*written.values()], [*others.values()]
    if not others or not all(_is_ordinary(x) for side in sides for x in side):
        return frozenset()
    with no_function_modes():
        if not lie_apart([x.real for x in written.values()], [x.real for x in others.values()]):
            return frozenset()
    first, second = (", ".join(guards.adopt(x.real, x.path).variable for x in side) for side in sides)
    text = "a tensor that the function writes into may now share memory with one that it reads"
    guards.require(f"{guards.constant(lie_apart)}([{first}], [{second}])", text)
    return frozenset(others)
