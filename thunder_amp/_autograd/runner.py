"""One piece of the backward at run time, finished for each set of gradients that it is given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from thunder_amp._autograd.absent import for_gradients
from thunder_amp._autograd.pieces import Piece
from thunder_amp._compiling import compiling
from thunder_amp._interrupts import interrupts_held
from thunder_amp._ir import Handle, Trace, Value

Present = tuple[bool, ...]  # for each value that a piece receives, whether it exists


class PassResults(Protocol):
    """A trace after each pass."""

    @property
    def targets(self) -> list[Any]: ...
    def __getitem__(self, index: Any) -> Any: ...
    def to_function(self) -> Callable[..., Any]: ...


# Fuses the last of the traces. The result takes its inputs as one list.
Finish = Callable[[Sequence[Trace]], PassResults]
CompileKernels = Callable[[Iterable[Any]], None]  # of these targets, together


class Finished(NamedTuple):
    """A piece, compiled for one set of gradients."""

    pruned: Trace  # its results are None where those gradients give none
    steps: PassResults
    function: Callable[..., Any]


class Runner:
    def __init__(self, piece: Piece, finish: Finish) -> None:
        self.piece, self._finish = piece, finish
        saved = piece.trace.args[: len(piece.saved)]
        self.tensors = piece.saved[: sum(isinstance(x, Value) for x in saved)]
        self.objects = piece.saved[len(self.tensors) :]
        self.holds_memory = any(isinstance(x, (Value, Handle)) for x in saved)
        self._finished: dict[Present, Finished] = {}
        self.ready: dict[Present, Callable[..., Any]] = {}  # the functions whose kernels are compiled, or under way

    def finished(self, present: Present) -> Finished:
        if present not in self._finished:
            with compiling("preparing the backward"), interrupts_held():
                piece = self.piece
                absent = [name for name, flag in zip(piece.received, present, strict=True) if not flag]
                pruned = for_gradients(piece.trace, piece.gradients, absent)
                steps = self._finish([piece.trace] if pruned is piece.trace else [piece.trace, pruned])
                self._finished.setdefault(present, Finished(pruned, steps, steps.to_function()))
        return self._finished[present]
