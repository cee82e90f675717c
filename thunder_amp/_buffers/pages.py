"""Advice to the kernel about whole pages. It is given on Linux only."""

import ctypes
import mmap
import sys


def _advise(address: int, nbytes: int, advice: str) -> None:
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), getattr(mmap, advice))


def prefer_huge(address: int, nbytes: int) -> None:
    _advise(address, nbytes, "MADV_HUGEPAGE")


def discard(address: int, nbytes: int) -> None:
    """Give back the pages that lie wholly inside this range. Their contents are lost."""
    _advise(address, nbytes, "MADV_DONTNEED")
