"""One allocation from torch, and the blocks that are lent out of it."""

import ctypes
import weakref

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
        pages.prefer_huge(self._address, nbytes)

    def retire(self) -> None:
        """Lend no more. The allocation lasts as long as its last block, but only those blocks' pages stay."""
        for start, end in self.holes:
            self._discard(start, end - start)

    def discard_with(self, holder: object | None, offset: int, size: int) -> None:
        """Give a block's pages back when its holder dies."""
        if holder is None:
            self._discard(offset, size)
        else:
            weakref.finalize(holder, self._discard, offset, size).atexit = False

    def _discard(self, offset: int, size: int) -> None:
        pages.discard_pages(self._address + offset, size)
