"""One allocation from torch, and the blocks that are lent out of it."""

import ctypes

import torch

from . import pages
from .placement import Holes


class Slab:
    def __init__(self, nbytes: int) -> None:
        storage = torch.UntypedStorage(nbytes, device="cpu")
        self.nbytes, self.holes, self._address = nbytes, Holes(nbytes), storage.data_ptr()
        memory = (ctypes.c_char * nbytes).from_address(self._address)
        memory.storage = storage  # type: ignore[attr-defined]  # so every slice keeps the allocation alive
        self.memory = memoryview(memory).cast("B")
        self._retired = False
        pages.prefer_huge(self._address, nbytes)

    def give_back(self, offset: int, size: int) -> None:
        if self._retired:
            pages.discard(self._address + offset, size)
        else:
            self.holes.give_back(offset, size)

    def retire(self) -> None:
        """Lend no more. The allocation lasts as long as its last block, but only those blocks' pages stay."""
        self._retired = True
        for start, end in self.holes:
            pages.discard(self._address + start, end - start)
