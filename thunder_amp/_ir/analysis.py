"""Which values share memory, and which ops a trace can do without."""

from collections.abc import Iterable

from thunder_amp._ir.ops import Op
from thunder_amp._ir.trace import Trace


class Storages:
    """Groups a trace's values by the memory that they lie in.

    All inputs are one group. Callers may pass tensors that overlap, and as a rule no guard rules that out.
    """

    INPUTS = "<inputs>"

    def __init__(self, trace: Trace) -> None:
        self._inputs = {x.name for x in trace.args}
        self._base: dict[str, str] = {}
        self.mutated: set[str] = set()
        for op in trace.ops:
            self._base.update({output: self.base(source) for output, source in op.views.items()})
            self.mutated.update(self.groups(op.mutates))

    def base(self, name: str) -> str:
        """The input or the newly made tensor that `name` is a view of; else itself."""
        return self._base.get(name, name)

    def group(self, name: str) -> str:
        base = self.base(name)
        return self.INPUTS if base in self._inputs else base

    def groups(self, names: Iterable[str]) -> set[str]:
        return {self.group(name) for name in names}


def eliminate_dead_code(trace: Trace) -> list[Op]:
    """The ops that the results need, and those that have effects."""
    storages = Storages(trace)
    needed = set(trace.end.reads)
    read_groups = {Storages.INPUTS, *storages.groups(needed)}
    alive = []
    for op in reversed(trace.ops):
        if op.keep or not needed.isdisjoint(op.writes) or not read_groups.isdisjoint(storages.groups(op.mutates)):
            alive.append(op)
            needed.update(op.reads)
            needed.update(symbol for x in op.tensors for number in x.meta.numbers for symbol in number.symbols)
            read_groups |= storages.groups(op.reads)
    return alive[::-1]


def without_dead_code(trace: Trace) -> Trace:
    """The last step of a pass that may have left some ops unused."""
    return trace.derive(trace.made_by, eliminate_dead_code(trace))
