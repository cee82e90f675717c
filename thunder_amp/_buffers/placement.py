"""Where blocks go in a stretch of memory, and how long a stretch a recorded step needs. This is only arithmetic."""

import bisect
from collections.abc import Iterator, Sequence

# A block's number, its size, and whether it is placed from the top. A block's second event is its death.
Event = tuple[int, int, bool]
_GROWTH = 1.02


class Holes:
    """The free parts of a stretch.

    Activations die in about the reverse of their order, while gradients pile up. Placed from opposite ends, the
    gradients grow into the space that the activations leave.
    """

    def __init__(self, size: int) -> None:
        self._starts, self._ends = [0], [size]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._starts, self._ends, strict=True)

    def take(self, size: int, from_top: bool) -> int | None:
        """The offset of a new block, or None if no hole is large enough."""
        starts, ends = self._starts, self._ends
        for index in reversed(range(len(starts))) if from_top else range(len(starts)):
            start, end = starts[index], ends[index]
            if end - start < size:
                continue
            if end - start == size:
                del starts[index], ends[index]
            elif from_top:
                ends[index] = end - size
            else:
                starts[index] = start + size
            return end - size if from_top else start
        return None

    def give_back(self, offset: int, size: int) -> None:
        starts, ends = self._starts, self._ends
        index, end = bisect.bisect(starts, offset), offset + size
        if index < len(starts) and starts[index] == end:
            del starts[index]
            end = ends.pop(index)
        if index and ends[index - 1] == offset:
            ends[index - 1] = end
        else:
            starts.insert(index, offset)
            ends.insert(index, end)


def peak(events: Sequence[Event]) -> int:
    """The most bytes that are alive at once."""
    alive: set[int] = set()
    total = highest = 0
    for block, size, _ in events:
        total += -size if block in alive else size
        highest = max(highest, total)
        alive.add(block)
    return highest


def _fit(events: Sequence[Event], stretch: int) -> bool:
    holes = Holes(stretch)
    offsets: dict[int, int] = {}
    for block, size, from_top in events:
        if block in offsets:
            holes.give_back(offsets.pop(block), size)
        elif (offset := holes.take(size, from_top)) is None:
            return False
        else:
            offsets[block] = offset
    return True


def stretch_for(events: Sequence[Event], alignment: int) -> int:
    """About the shortest stretch in which every one of these blocks finds a place."""
    stretch = peak(events)
    while not _fit(events, stretch):
        stretch = (int(stretch * _GROWTH) // alignment + 1) * alignment
    return stretch
