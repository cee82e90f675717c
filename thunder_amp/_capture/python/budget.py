"""How long tracing may go on."""

import operator
from dataclasses import dataclass
from typing import Any

from thunder_amp._capture.python.native import within
from thunder_amp._errors import UnsupportedError
from thunder_amp._interrupts import deliver_interrupt

MOST_CALLS = 20_000  # of torch functions that compute something
MOST_ITERATIONS = 200_000  # of all loops together
MOST_DEPTH = 400
# After so many iterations, a loop is taken to go on as it began.
_SAMPLE = 200


class Abandoned(BaseException):
    """Ends tracing. The function's own `except Exception` must not catch it and carry on."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.error = UnsupportedError(f"It is too large to trace: {cause}.")


@dataclass
class _Loop:
    iterator: Any  # holding it keeps its id from being reused
    calls_before: int
    iterations_before: int
    items_taken: int = 0


class TracingBudget:
    """Its methods are called where the interpreter can safely be stopped, so Ctrl-C takes effect in them too."""

    def __init__(self) -> None:
        self._calls = self._iterations = 0
        self._loops: dict[int, _Loop] = {}  # by the iterator's id

    def call(self) -> None:
        deliver_interrupt()
        self._calls += 1
        if self._calls > MOST_CALLS:
            self._abandon(f"it makes more than {MOST_CALLS:,} torch calls")

    def enter(self, depth: int) -> None:
        if depth > MOST_DEPTH:
            self._abandon(f"its calls are nested more than {MOST_DEPTH} deep")

    def iterate(self) -> None:
        deliver_interrupt()
        self._iterations += 1
        if self._iterations > MOST_ITERATIONS:
            self._abandon(f"its loops run more than {MOST_ITERATIONS:,} times")

    def foresee(self, iterator: Any) -> None:
        """A `for` loop is about to take its next item."""
        is_native = within(type(iterator).__module__, ("builtins", "thunder_amp"))
        if not is_native or not hasattr(iterator, "__length_hint__"):
            return
        loop = self._loops.setdefault(id(iterator), _Loop(iterator, self._calls, self._iterations))
        loop.items_taken += 1
        if loop.items_taken == _SAMPLE + 1:
            samples_left = operator.length_hint(iterator) / _SAMPLE
            if (self._calls - loop.calls_before) * samples_left > MOST_CALLS:
                self._abandon(f"this loop would make more than {MOST_CALLS:,} torch calls")
            if (self._iterations - loop.iterations_before) * samples_left > MOST_ITERATIONS:
                self._abandon(f"its loops would run more than {MOST_ITERATIONS:,} times")

    def _abandon(self, cause: str) -> None:
        self._calls = self._iterations = 0  # `finally` clauses still have to run
        raise Abandoned(cause)
