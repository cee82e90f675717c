"""Looking at the cache, bounding it and emptying it."""

from collections import defaultdict
from dataclasses import dataclass

from thunder_amp._buffers import BUDGET, POOL

from .store import STORE


@dataclass(frozen=True, repr=False)
class CacheInfo:
    """The weight cache at one moment."""

    hits: int
    """Casts saved since the last `clear_cache`."""
    misses: int
    """Casts made since the last `clear_cache`."""
    bytes: int
    """The size of all that is kept now: the copies and the buffers."""
    limit: int | None
    """The most that `bytes` may be."""
    entries: int
    """The number of copies held now."""
    not_kept: dict[str, str]
    """For each weight, by name, whose copy is not kept from region to region: why."""
    buffer_bytes: int = 0
    """The share of `bytes` that is kept for the large tensors of the next step on the CPU."""

    def __repr__(self) -> str:
        lines = [
            f"CacheInfo(hits={self.hits}, misses={self.misses}, bytes={self.bytes}, limit={self.limit}, "
            f"entries={self.entries}, buffer_bytes={self.buffer_bytes})"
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
            bytes=BUDGET.copies + BUDGET.buffers,
            limit=BUDGET.limit,
            entries=sum(len(entry.copies) for entry in entries),
            not_kept={entry.name: entry.not_kept for entry in entries if entry.not_kept} | STORE.unusual,
            buffer_bytes=BUDGET.buffers,
        )


def clear_cache() -> None:
    """Drop every cached copy and every kept buffer, and reset the counters. The byte limit stays."""
    STORE.clear()
    POOL.release()


def set_cache_limit(nbytes: int | None) -> None:
    """Hold at most `nbytes` of copies and buffers; None for no limit. A weight that does not fit is cast each time."""
    if nbytes is not None:
        if isinstance(nbytes, bool) or not isinstance(nbytes, int):
            raise TypeError(f"the cache limit must be a whole number of bytes or None, not {nbytes!r}")
        if nbytes < 0:
            raise ValueError(f"the cache limit cannot be negative, got {nbytes}")
    with STORE.lock:
        BUDGET.limit = nbytes
        if nbytes is not None:
            if BUDGET.room < 0:  # a copy saves more time than a buffer of its size
                POOL.release()
            STORE.shrink_to(nbytes)


def release_memory() -> bool:
    """Drop every copy and buffer, and say whether there was any, that is, whether trying again can help."""
    with STORE.lock:
        held = BUDGET.copies + BUDGET.buffers > 0
        STORE.shrink_to(0)
        POOL.release()
    return held
