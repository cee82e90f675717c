"""Looking at the cache, bounding it and emptying it."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from .store import STORE


@dataclass(frozen=True, repr=False)
class CacheInfo:
    """The weight cache at one moment."""

    hits: int
    """Casts saved since the last `clear_cache`."""
    misses: int
    """Casts made since the last `clear_cache`."""
    bytes: int
    """The size of the copies held now."""
    limit: int | None
    """The most that `bytes` may be."""
    entries: int
    """The number of copies held now."""
    not_kept: dict[str, str]
    """For each weight, by name, whose copy is not kept from region to region: why."""

    def __repr__(self) -> str:
        lines = [
            f"CacheInfo(hits={self.hits}, misses={self.misses}, bytes={self.bytes}, limit={self.limit}, "
            f"entries={self.entries})"
        ]
        by_reason = defaultdict(list)
        for name, reason in self.not_kept.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"  not kept across regions: {', '.join(names[:3])}{more}: {reason}")
        return "\n".join(lines)


def cache_info() -> CacheInfo:
    """Hits, misses and size of the weight cache, and which weights it does not keep."""
    with STORE.lock:
        entries = list(STORE.entries())
        return CacheInfo(
            hits=STORE.hits,
            misses=STORE.misses,
            bytes=STORE.nbytes,
            limit=STORE.limit,
            entries=sum(len(entry.copies) for entry in entries),
            not_kept={entry.name: entry.not_kept for entry in entries if entry.not_kept} | STORE.unusual,
        )


def clear_cache() -> None:
    """Drop every cached copy and reset the counters. The byte limit stays."""
    STORE.clear()


def set_cache_limit(nbytes: int | None) -> None:
    """Hold at most `nbytes` of copies; None for no limit. Weights that do not fit are cast at every call."""
    if nbytes is not None:
        if isinstance(nbytes, bool) or not isinstance(nbytes, int):
            raise TypeError(f"the cache limit must be a whole number of bytes or None, not {nbytes!r}")
        if nbytes < 0:
            raise ValueError(f"the cache limit cannot be negative, got {nbytes}")
    with STORE.lock:
        STORE.limit = nbytes
        if nbytes is not None:
            STORE.shrink_to(nbytes)


def release_memory() -> bool:
    """Drop every copy, and say whether there was any, that is, whether trying again can help."""
    with STORE.lock:
        held = STORE.nbytes > 0
        STORE.shrink_to(0)
    return held


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The CPU allocator, oneDNN and nvFuser raise plain RuntimeErrors."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
