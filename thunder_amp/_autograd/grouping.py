"""Sorts the ops of a backward trace by the outputs whose cotangents they depend on.

Eager runs an op exactly when its backward reaches one of those outputs, so such a group is all run or all left out.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from thunder_amp._autograd.buckets import is_product
from thunder_amp._capture import Capture, Dependence
from thunder_amp._ir import Op, Storages, Trace, flat

Outputs = frozenset[int]


def needs(op: Op) -> Iterator[str]:
    """What an op reads, and the symbols in its tensors' sizes."""
    yield from op.reads
    yield from (symbol for x in op.tensors for number in x.meta.numbers for symbol in number.symbols)


def _connected(ops: list[Op], position: dict[Op, int]) -> list[list[Op]]:
    """Groups of ops that pass values to each other, or whose effects follow each other directly."""
    leader = {op: op for op in ops}

    def find(op: Op) -> Op:
        while leader[op] is not op:
            leader[op] = leader[leader[op]]
            op = leader[op]
        return op

    makers: dict[str, Op] = {}
    last_effect, previous = None, None
    for op in ops:
        if previous is not None and position[op] > position[previous] + 1:
            last_effect = None
        linked = [makers[name] for name in needs(op) if name in makers]
        for other in [*linked, last_effect] if op.keep and last_effect else linked:
            leader[find(other)] = find(op)
        makers.update(dict.fromkeys(op.writes, op))
        last_effect, previous = op if op.keep else last_effect, op
    groups = defaultdict(list)
    for op in ops:
        groups[find(op)].append(op)
    return list(groups.values())


def _repeatable(backward: Trace, capture: Capture, saved: int, too_dear: set[str]) -> dict[str, Op]:
    """Cheap work on saved values alone, by its results. Each piece does it for itself, inside its kernels."""
    assert capture.backward is not None
    storages, available = Storages(backward), {x.name for x in backward.args[:saved]}
    captured = {name for op in flat(capture.backward.ops) for name in op.writes}
    changed = {storages.base(name) for op in backward.ops for name in op.mutates}
    found: dict[str, Op] = {}
    for op in backward.ops:
        # Passes add such work to the backward in order to save less.
        is_cheap = op.is_view or op.is_cast or captured.isdisjoint(op.writes)
        is_pure = not op.keep and changed.isdisjoint(map(storages.base, (*op.reads, *op.writes)))
        if is_cheap and is_pure and op.writes and available.issuperset(op.reads) and too_dear.isdisjoint(op.writes):
            available.update(op.writes)
            found.update(dict.fromkeys(op.writes, op))
    return found


class Grouping:
    def __init__(self, backward: Trace, capture: Capture, saved: int) -> None:
        """Needs a lowered backward with so many saved values."""
        outputs = [index for index, kind in enumerate(capture.output_kinds) if kind.has_cotangent]
        self.cotangents = dict(zip(outputs, backward.args[saved:], strict=False))
        self._dependence = Dependence(x.name for x in self.cotangents.values())
        self._outputs = {op: self._outputs_of(self._dependence.follow(op)) for op in backward.ops}
        self.repeatable = _repeatable(backward, capture, saved, self._shared_operands(backward))
        self.ops = [op for op in backward.ops if self.repeatable.keys().isdisjoint(op.writes)]
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.readers: dict[str, list[Op]] = defaultdict(list)
        for op in self.ops:
            for name in op.reads:
                self.readers[name].append(op)
        self.shared = self._place_free_ops()
        self.groups: dict[Outputs, list[Op]] = {frozenset({index}): [] for index in outputs}
        for op in self.ops:
            if self._outputs[op]:
                self.groups.setdefault(self._outputs[op], []).append(op)

    def outputs_behind(self, name: str) -> Outputs:
        """Those that a value depends on once the backward has ended."""
        return self._outputs_of(self._dependence.of(name))

    def _outputs_of(self, cotangents: frozenset[str]) -> Outputs:
        return frozenset(index for index, x in self.cotangents.items() if x.name in cotangents)

    def _shared_operands(self, backward: Trace) -> set[str]:
        """What the products of several groups read. To repeat that would take a kernel in each."""
        storages, users = Storages(backward), defaultdict(set)
        for op in filter(is_product, backward.ops):
            for name in op.reads:
                users[storages.base(name)].add(self._outputs[op])
        return {name for name, groups in users.items() if len(groups) > 1}

    def _place_free_ops(self) -> list[list[Op]]:
        """Ops that depend on no cotangent join the group that uses them. Returns those that several groups use."""
        shared = []
        for ops in _connected([op for op in self.ops if not self._outputs[op]], self.position):
            users = [user for op in ops for name in op.writes for user in self.readers.get(name, ())]
            wanted_by = {self._outputs[user] for user in users if self._outputs[user]}
            if len(wanted_by) > 1:
                shared.append(ops)
                continue
            # An effect that nothing reads goes with the op that follows it.
            later = (self._outputs[op] for op in itertools.islice(self.ops, self.position[ops[-1]], None))
            owner = next(filter(None, itertools.chain(wanted_by, later)), frozenset(self.cotangents))
            self._outputs.update(dict.fromkeys(ops, owner))
        return shared
