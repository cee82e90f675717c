"""Advice to the kernel about whole pages. It is given on Linux only."""

import ctypes
import mmap
import sys

from torch import Tensor

_LEAST_HUGE_BYTES = 4 << 20  # so that a whole huge page lies inside


def _advise(address: int, nbytes: int, advice: str) -> None:
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), getattr(mmap, advice))


def prefer_huge(address: int, nbytes: int) -> None:
    _advise(address, nbytes, "MADV_HUGEPAGE")


def in_huge_pages(new: Tensor) -> Tensor:
    """For a dense tensor that nothing has written yet. It is then quicker to fill, and to read."""
    if new.nbytes >= _LEAST_HUGE_BYTES:
        prefer_huge(new.data_ptr(), new.nbytes)
    return new


def discard_pages(address: int, nbytes: int) -> None:
    """Give back the pages that lie wholly inside this range. Their contents are lost."""
    _advise(address, nbytes, "MADV_DONTNEED")
