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
        # Starts and ends, in order. Each change is one assignment, which Ctrl-C cannot leave half done.
        self._holes = [(0, size)]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._holes)

    def take(self, size: int, from_top: bool) -> int | None:
        """The offset of a new block, or None if no hole is large enough."""
        holes = self._holes
        for index in reversed(range(len(holes))) if from_top else range(len(holes)):
            start, end = holes[index]
            if end - start >= size:
                rest = (start, end - size) if from_top else (start + size, end)
                holes[index : index + 1] = [rest] if end - start > size else []
                return end - size if from_top else start
        return None

    def give_back(self, offset: int, size: int) -> None:
        holes, start, end = self._holes, offset, offset + size
        first = last = bisect.bisect(holes, (start, end))
        if last < len(holes) and holes[last][0] == end:
            end, last = holes[last][1], last + 1
        if first and holes[first - 1][1] == start:
            start, first = holes[first - 1][0], first - 1
        holes[first:last] = [(start, end)]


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
