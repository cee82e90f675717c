"""Storages for the tensors that a call returns. The caller may keep one for good, so each is a whole allocation."""

import sys
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

from thunder_amp._torch.storage import holders_of, lazy_clone

from .budget import BUDGET

# A storage that has not been used again within this many calls is let go.
_PATIENCE = 4


def copy_on_write(result: Tensor) -> Tensor:
    """A copy that shares the memory of a call's result until either is written to."""
    try:
        copy = lazy_clone(result)
    except RuntimeError:  # the memory is not torch's own
        return result.clone()
    copy.untyped_storage().source = result.untyped_storage()  # type: ignore[attr-defined]  # or it would seem free
    return copy


@dataclass
class _Spare:
    storage: UntypedStorage
    address: int
    nbytes: int
    last_call: int
    references: int = 0  # to the storage's Python object, when only we hold it

    def is_free(self) -> bool:
        return holders_of(self.storage) == 1 and sys.getrefcount(self.storage) <= self.references

    def is_as_made(self) -> bool:
        """Its last holder may have resized it, had NumPy fix its size, or shared it with another process."""
        storage = self.storage
        is_private = storage.resizable() and not storage.is_shared()
        return is_private and storage.nbytes() == self.nbytes and storage.data_ptr() == self.address


class Spares:
    def __init__(self) -> None:
        self._by_size: dict[int, list[_Spare]] = {}
        self._wanted: dict[int, int] = {}  # the last call that asked for each size
        self._calls = 0

    def take(self, nbytes: int) -> UntypedStorage:
        for spare in self._by_size.get(nbytes, ()):
            if spare.is_free() and spare.is_as_made():
                spare.last_call = self._calls
                return spare.storage
        # Sizes that change from call to call, as a decoder's keys and values do, are not worth keeping.
        is_recurring = self._wanted.setdefault(nbytes, self._calls) < self._calls
        if not is_recurring or nbytes > BUDGET.room:
            return UntypedStorage(nbytes, device="cpu")
        spare = _Spare(UntypedStorage(nbytes, device="cpu"), 0, nbytes, self._calls)
        spare.address, spare.references = spare.storage.data_ptr(), sys.getrefcount(spare.storage)
        self._by_size.setdefault(nbytes, []).append(spare)
        BUDGET.buffers += nbytes
        return spare.storage

    def next_call(self) -> None:
        self._calls += 1
        self.forget(before=self._calls - _PATIENCE)

    def forget(self, before: int = sys.maxsize) -> None:
        for nbytes, spares in list(self._by_size.items()):
            kept = [spare for spare in spares if spare.last_call >= before]
            BUDGET.buffers -= (len(spares) - len(kept)) * nbytes
            spares[:] = kept
            if not kept:
                del self._by_size[nbytes]
        self._wanted = {size: call for size, call in self._wanted.items() if call >= before or size in self._by_size}
