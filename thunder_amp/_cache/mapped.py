"""Moves weights out of a privately mapped file, where `from_pretrained` leaves them, to memory that can be watched."""

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from thunder_amp._buffers import discard_pages
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.mapped import CAN_SWAP_MEMORY, owners_of, swap_memory
from thunder_amp._torch.storage import address_of, holders_of

from .casting import ordinary_tensors
from .watch import plain_storage


class _Mapping(NamedTuple):
    addresses: range
    is_clean: bool  # nobody has written to it, so its pages can be read from the file again


def move_out_of_files(weights: Sequence[Tensor]) -> None:
    """Move each weight whose memory nothing else could go on showing. Tensors that share its storage move with it."""
    mappings = _private_mappings()
    mapped = {id(x.untyped_storage()): x for x in weights if any(address_of(x) in m.addresses for m in mappings)}
    if not mapped:
        return
    with no_function_modes():  # it looks at every tensor in the process, and none of their classes expects that
        movable = _without_hidden_aliases(mapped)
    for weight in movable:
        storage, address = weight.untyped_storage(), address_of(weight)
        with ordinary_tensors():
            moved = storage.clone()
            if CAN_SWAP_MEMORY:
                swap_memory(storage, moved)
                storage, moved = moved, storage
            else:
                weight.data = weight.new_empty(0).set_(moved, weight.storage_offset(), weight.shape, weight.stride())
        # Another thread may be reading the old memory, so it stays mapped. Its pages need not stay resident.
        moved.mapping = storage  # type: ignore[attr-defined]
        if any(address in mapping.addresses and mapping.is_clean for mapping in mappings):
            discard_pages(address, storage.nbytes())


def _private_mappings() -> list[_Mapping]:
    """The address ranges in which this process has its own copy-on-write view of a file.

    Python's `mmap`, which NumPy uses too, keeps its file open and torch does not. An open file may thus have an
    array on it.
    """
    if sys.platform != "linux":
        return []
    try:
        lines = Path("/proc/self/smaps").read_bytes().splitlines()
        open_files = {_inode(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd")}
    except OSError:
        return []
    mappings = []
    addresses = None
    for first, second, *rest in (line.split() for line in lines if b"-" in line or line.startswith(b"Anonymous:")):
        if first != b"Anonymous:":
            start, end = (int(address, 16) for address in first.split(b"-"))
            inode = int(rest[2])
            addresses = range(start, end) if second.endswith(b"p") and inode and inode not in open_files else None
        elif addresses is not None:
            mappings.append(_Mapping(addresses, is_clean=int(second) == 0))
    return mappings


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:  # closed since it was listed
        return 0


def _without_hidden_aliases(weights: dict[int, Tensor]) -> list[Tensor]:
    """Those that are the only storage on their memory, and that no NumPy array or DLPack capsule can be viewing.

    An array or a capsule keeps a bare address. It holds the storage through a tensor of its own, which no Python
    container refers to.
    """
    tensors: defaultdict[int, list[Tensor]] = defaultdict(list)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Tensor) and (storage := plain_storage(candidate)) is not None:
            if candidate.is_cpu:
                tensors[id(storage)].append(candidate)
    aliases = [x for key, weight in weights.items() for x in tensors[key] if x is not weight]
    ours = {id(aliases), *map(id, tensors.values())}
    holders = [holder for holder in gc.get_referrers(*aliases) if id(holder) not in ours] if aliases else []
    contained = set(map(id, gc.get_referents(*holders)))
    overlapping = _overlapping({key: some[0] for key, some in tensors.items() if some} | weights)

    def is_alone(key: int, weight: Tensor) -> bool:
        others = [x for x in tensors[key] if x is not weight]
        if key in overlapping or holders_of(weight.untyped_storage()) != len(others) + 2:
            return False
        if others and not CAN_SWAP_MEMORY:
            return False
        # Torch refuses to export what requires grad. Autograd is then the other owner.
        is_exported = any(owners_of(x) > 1 and not x.requires_grad for x in (weight, *others))
        return not is_exported and all(id(x) in contained for x in others)

    return [weight for key, weight in weights.items() if is_alone(key, weight)]


def _overlapping(tensors: dict[int, Tensor]) -> set[int]:
    """The keys of the storages that have memory in common with another."""
    spans = sorted((address_of(x), x.untyped_storage().nbytes(), key) for key, x in tensors.items())
    found: set[int] = set()
    reach, furthest = 0, 0
    for start, nbytes, key in spans:
        if start < reach and nbytes:
            found |= {key, furthest}
        if start + nbytes > reach:
            reach, furthest = start + nbytes, key
    return found
