"""A lookaside is called in place of a function that the interpreter cannot, or should not, look into."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

Lookaside = Callable[..., Any]


class Lookasides(Protocol):
    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        """What to call in place of `fn`, with the same arguments."""


class LookasideTable:
    """Lookasides by the identity of their functions, since what is called need not be hashable."""

    def __init__(self, *parts: Mapping[Any, Lookaside]) -> None:
        self._by_id = {id(fn): (fn, lookaside) for part in parts for fn, lookaside in part.items()}

    def get(self, fn: Any) -> Lookaside | None:
        found = self._by_id.get(id(fn))
        return None if found is None else found[1]
