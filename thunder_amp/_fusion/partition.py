"""Gathers a trace's fusible ops into regions.

A fusible op waits, with those that it is connected to, until something unfusible needs a result; then they run as
one region. Views cost nothing inside a region, so each region repeats the ones that it needs and never returns one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from thunder_amp._fusion.backend import Backend
from thunder_amp._ir import Op, Storages, Trace, Value

Select = Callable[[Op], Backend | None]


@dataclass(eq=False)
class Group:
    """Ops that run as one region, in order."""

    backend: Backend
    device: torch.device
    ops: list[Op] = field(default_factory=list)
    bases: set[str] = field(default_factory=set)  # the memory that it reads

    @property
    def made(self) -> list[str]:
        """The names of its new tensors."""
        return [name for op in self.ops if not op.is_view for name in op.writes]


def _hoisted(trace: Trace, storages: Storages, backends: dict[Op, Backend]) -> list[Op]:
    """Each fusible op moved up to the last op that it must follow, where the group of that op is still open."""
    places: dict[Op, tuple[int, int]] = {}
    made_at: dict[str, int] = {}
    written_at: dict[str, int] = {}
    for index, op in enumerate(trace.ops):
        place = index
        is_overwritten_later = not storages.mutated.isdisjoint(storages.groups(op.writes))
        if op in backends and (op.is_view or not is_overwritten_later):
            makers = [made_at.get(name, -1) for name in op.reads]
            writers = [written_at.get(group, -1) for group in storages.groups(op.reads)]
            place = max([*makers, *writers], default=-1)
        places[op] = place, index
        made_at.update(dict.fromkeys(op.writes, place))
        written_at.update(dict.fromkeys(storages.groups(op.mutates), index))
    return sorted(places, key=places.__getitem__)


class _Scheduler:
    def __init__(self, trace: Trace, select: Select) -> None:
        self.trace, self.storages = trace, Storages(trace)
        self.backends = {op: backend for op in trace.ops if (backend := select(op)) is not None}
        self.ops = _hoisted(trace, self.storages, self.backends)
        self.order = {op: index for index, op in enumerate(self.ops)}
        self.steps: list[Op | Group] = []
        self.waiting: dict[str, Group] = {}  # by the names that they will make
        self.open: dict[Group, None] = {}
        self.views: dict[str, Op] = {}  # views that a region can repeat, by their outputs
        self.emitted: set[Op] = set()
        self.fused_until: dict[str, int] = {}  # the last fusible op that reads each base
        self.last_reader: dict[str, Op] = {}  # of each base
        for op in (*self.ops, trace.end):
            self.last_reader.update(dict.fromkeys(map(self.storages.base, op.reads), op))
        for op in self.ops:
            if op in self.backends and not op.is_view:
                self.fused_until.update(dict.fromkeys(map(self.storages.base, op.reads), self.order[op]))

    def run(self) -> list[Op | Group]:
        for op in self.ops:
            if op not in self.backends:
                self._unfused(op)
            elif op.is_view:
                self.views.update(dict.fromkeys(op.writes, op))
            else:
                self._fused(op)
        self._provide(self.trace.end.reads)
        return self.steps

    def _view_chain(self, name: str) -> tuple[list[Op], str]:
        """The fusible views that lead to `name`, and the value that they begin at."""
        chain: list[Op] = []
        while name in self.views:
            chain.insert(0, self.views[name])
            name = chain[0].views[name]
        return chain, name

    def _fused(self, op: Op) -> None:
        group = Group(self.backends[op], op.tensors[0].meta.device, [op])
        for x in op.inputs:
            if isinstance(x, Value):
                chain, base = self._view_chain(x.name)
                group.ops += chain
                group.bases.add(base)
        for other in self._neighbours(group):
            del self.open[other]
            group.ops += other.ops
            group.bases |= other.bases
        group.ops = sorted(set(group.ops), key=self.order.__getitem__)
        self.open[group] = None
        self.waiting.update(dict.fromkeys(group.made, group))

    def _neighbours(self, group: Group) -> list[Group]:
        """The open groups that make what it reads, or that read the same new tensor, which one kernel reads once."""
        makers = {self.waiting[base] for base in group.bases if base in self.waiting}
        new_tensors = {base for base in group.bases if self.storages.group(base) != Storages.INPUTS}

        def reads_the_same(other: Group) -> bool:
            return other.device == group.device and not new_tensors.isdisjoint(other.bases)

        return [other for other in self.open if other in makers or reads_the_same(other)]

    def _close(self, group: Group) -> None:
        del self.open[group]
        for member in group.ops:
            for name in member.writes:
                self.waiting.pop(name, None)
        self.steps.append(group)

    def _provide(self, names: Iterable[str]) -> None:
        """Add the steps that these values still wait for."""
        for name in names:
            chain, base = self._view_chain(name)
            if base in self.waiting:
                self._close(self.waiting[base])
            self.steps += [view for view in chain if view not in self.emitted]
            self.emitted.update(chain)

    def _unfused(self, op: Op) -> None:
        self._provide(op.reads)
        changed = self.storages.groups(op.mutates)
        goes_first = self._frees_memory(op)
        for group in list(self.open):
            is_overwritten = bool(changed) and not changed.isdisjoint(self.storages.groups(group.bases))
            if is_overwritten or (not goes_first and self._waits_in_vain(group, op)):
                self._close(group)
        self.steps.append(op)

    def _frees_memory(self, op: Op) -> bool:
        """Whether less is alive after `op` than before, which leaves more room for a waiting group's results."""
        dying = {base for base in map(self.storages.base, op.reads) if self.last_reader[base] is op}
        dying -= {base for group in self.open for base in group.bases}
        return self._bytes(dying) > self._bytes(op.writes)

    def _may_grow(self, group: Group, now: Op) -> bool:
        """Whether a later fusible op reads one of its results."""
        return any(self.fused_until.get(name, -1) > self.order[now] for name in group.made)

    def _waits_in_vain(self, group: Group, now: Op) -> bool:
        """Whether the group can grow no more, and holds more memory while it waits than once it has run."""
        if self._may_grow(group, now):
            return False
        held = [base for base in group.bases if base not in self.waiting and base not in self.views]
        if self.storages.groups(held) == {Storages.INPUTS} and all(op.is_cast or op.is_view for op in group.ops):
            return False  # casting a weight early would free nothing
        results = [name for name in group.made if name not in group.bases]
        return self._bytes(held) > self._bytes(results)

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(x.meta.nbytes for x in map(self.trace.values.get, names) if isinstance(x, Value))


class _PromptScheduler(_Scheduler):
    """A group whose results are only returned runs as soon as it is complete."""

    def __init__(self, trace: Trace, select: Select) -> None:
        super().__init__(trace, select)
        unfused = (op for op in self.ops if op not in self.backends and not op.is_view)
        self.awaited = {self.storages.base(name) for op in unfused for name in op.reads}

    def _unfused(self, op: Op) -> None:
        for group in list(self.open):
            if self.awaited.isdisjoint(group.made) and not self._may_grow(group, op):
                self._close(group)
        super()._unfused(op)


def kernel_order(trace: Trace, select: Select) -> list[Op]:
    """The trace's ops with those of each region side by side, so that a cut before an unfused op splits no region."""
    steps = _PromptScheduler(trace, select).run()
    ordered = (op for step in steps for op in (step.ops if isinstance(step, Group) else [step]))
    return list(dict.fromkeys((*ordered, *trace.ops)))


def partition(trace: Trace, select: Select) -> list[Op | Group]:
    """The trace's work in an order that gives the same results: single ops for torch, and groups for a backend."""
    return _Scheduler(trace, select).run()
