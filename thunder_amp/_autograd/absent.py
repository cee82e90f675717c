"""A piece of the backward for one set of gradients that exist. The others are None, and stay so where eager's do."""

from collections.abc import Collection

import torch

from thunder_amp._capture import Dependence, caused_by, or_zeros
from thunder_amp._ir import Op, Storages, Trace, Value, without_dead_code
from thunder_amp._torch.storage import strided_zeros

aten = torch.ops.aten

_MARKS = (caused_by, or_zeros)


def _zeros(x: Value) -> Op:
    return Op.call(strided_zeros, (x.meta.shape, x.meta.strides, x.meta.dtype, x.meta.device), x)


class _Pruner:
    def __init__(self, piece: Trace, gradients: Collection[str], absent: Collection[str]) -> None:
        self._storages, self._names = Storages(piece), piece.namer
        self._dependence = Dependence([*gradients, *(op.output.name for op in piece.ops if op.target in _MARKS)])
        self._absent, self._unmade = set(absent), set(absent)  # the latter have no line that makes them
        self._renames: dict[str, Value] = {}
        self.ops: list[Op] = []

    def _is_absent(self, x: object) -> bool:
        sources = self._dependence.of(x.name) if isinstance(x, Value) else frozenset()
        return bool(sources) and sources <= self._absent

    def result(self, x: Value) -> Value | None:
        return None if self._is_absent(x) else self._renames.get(x.name, x)

    def take(self, op: Op) -> None:
        if op.target in _MARKS:
            return self._take_mark(op)
        terms = [x for x in op.args if not self._is_absent(x)]
        sources = self._dependence.follow(op)
        is_written = not self._storages.mutated.isdisjoint(self._storages.groups(op.writes))
        is_pure = not (op.keep or op.mutates or is_written)
        if is_pure and sources and sources <= self._absent and all(isinstance(x, Value) for x in op.outputs):
            self._unmade.update(op.writes)
        elif is_pure and op.target is aten.add.Tensor and not op.kwargs and _is_the_only_term(terms, op.output):
            self._rename(op.output, terms[0])
        else:
            for x in op.renamed(self._renames).inputs:
                if isinstance(x, Value) and x.name in self._unmade:
                    self._make_zeros(x)
            self.ops.append(op.renamed(self._renames))

    def _make_zeros(self, x: Value) -> None:
        """Under a new name, since `x` may be an argument, which is None."""
        zeros = Value(self._names.numbered(), x.meta)
        self._unmade.remove(x.name)
        self._renames = {name: zeros if new.name == x.name else new for name, new in self._renames.items()}
        self._renames[x.name] = zeros
        self.ops.append(_zeros(zeros))

    def _take_mark(self, op: Op) -> None:
        gradient, *causes = op.args
        if not (self._is_absent(gradient) or (op.target is caused_by and all(map(self._is_absent, causes)))):
            self._rename(op.output, gradient)
        elif op.target is or_zeros:
            self.ops.append(_zeros(op.output))
        else:
            self._absent.add(op.output.name)
            self._unmade.add(op.output.name)

    def _rename(self, old: Value, new: Value) -> None:
        self._renames[old.name] = self._renames.get(new.name, new)


def _is_the_only_term(terms: list[object], total: Value) -> bool:
    return len(terms) == 1 and isinstance(terms[0], Value) and terms[0].meta == total.meta


def for_gradients(piece: Trace, gradients: Collection[str], absent: Collection[str]) -> Trace:
    """`gradients` are those among the piece's arguments. Leaves a trace without marks that does not read `absent`.

    As in eager, a formula that gets only None gives None, a sum leaves a missing term out, and all else gets zeros.
    """
    if not absent and not any(op.target in _MARKS for op in piece.ops):
        return piece
    pruner = _Pruner(piece, gradients, absent)
    for op in piece.ops:
        pruner.take(op)
    results = tuple(map(pruner.result, piece.results))
    return without_dead_code(piece.derive("Pruning to the gradients that exist", pruner.ops, results))
