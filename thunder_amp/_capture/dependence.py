"""Which gradients a line of the backward exists for. Where the data flow does not show it, a mark does."""

from collections.abc import Iterable

import torch

from thunder_amp._ir import Op


class Dependence:
    """Which of some source values each value depends on, through ops' results and their writes in place."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._sources = {name: frozenset({name}) for name in sources}
        self._base: dict[str, str] = {}

    def of(self, *names: str) -> frozenset[str]:
        memory = (self._base.get(name, name) for name in names)
        return frozenset().union(*(self._sources.get(name, ()) for name in (*names, *memory)))

    def follow(self, op: Op) -> frozenset[str]:
        """Take in the next op, and say what it depends on."""
        sources = self.of(*op.reads)
        self._base.update({view: self._base.get(base, base) for view, base in op.views.items()})
        written = (self._base.get(name, name) for name in op.mutates)
        self._sources.update(dict.fromkeys((*op.writes, *written), sources))
        return sources


def caused_by(gradient: torch.Tensor, *causes: torch.Tensor) -> torch.Tensor:
    """Marks a gradient that is not computed from `causes`, but exists only in a backward that reaches one of them."""
    return gradient


def or_zeros(gradient: torch.Tensor, *causes: torch.Tensor) -> torch.Tensor:
    """Marks what a custom backward is given. It runs on zeros in a backward that reaches it with no gradient."""
    return gradient
