"""The one limit on all that is kept between calls."""

import sys
from dataclasses import dataclass


@dataclass
class Budget:
    limit: int | None = None
    copies: int = 0  # bytes of the weights' copies
    buffers: int = 0

    @property
    def room(self) -> int:
        return sys.maxsize if self.limit is None else self.limit - self.copies - self.buffers


BUDGET = Budget()
