"""What became of each cast in a finished trace, and which of them were for nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._inspect.report import short
from thunder_amp._ir import Op, Trace, Value
from thunder_amp._paths import join_paths
from thunder_amp._transforms import is_cached


@dataclass(frozen=True)
class Cast:
    phase: str  # "forward" or "backward"
    module: str
    call: str
    value: str  # a weight's path, or a name in the trace
    source: torch.dtype
    target: torch.dtype
    how: str  # "cached", "fused", "batched" (in one call with other casts) or "alone"
    bytes: int  # of the result
    reason: str
    filename: str | None
    line: int | None


@dataclass(frozen=True)
class Waste:
    module: str
    problem: str
    bytes: int
    filename: str | None
    line: int | None


def _fate(line: Op) -> str:
    if is_cached(line):
        return "cached"
    work = [op for op in line.subsymbols if not op.is_view]
    if len(work) < 2 or getattr(line.target, "unfused_because", None):
        return "alone"
    is_batch = not line.sym.is_fusion and all(op.is_cast for op in work)
    return "batched" if is_batch else "fused"


class Casts:
    """The casts between floating-point dtypes in the trace that ran."""

    def __init__(
        self, trace: Trace, phase: str, prefix: str, weights: Mapping[str, str], symbols: Mapping[str, Any]
    ) -> None:
        self._phase, self._prefix, self._weights, self._symbols = phase, prefix, weights, symbols
        lines = [line for line in trace.bound_symbols if isinstance(line, Op) and (line.target or line.keep)]
        fates = {op: _fate(line) for line in lines for op in (line.subsymbols or [line]) if isinstance(op, Op)}
        self._fates = {op: fate for op, fate in fates.items() if op.is_float_cast}
        self._bases = {name: base for op in fates if op.is_view for name, base in op.views.items()}
        self._readers: dict[str, list[Op]] = defaultdict(list)
        for op in fates:
            if not op.is_view:
                for name in op.reads:
                    self._readers[self._base(name)].append(op)

    def _base(self, name: str) -> str:
        while name in self._bases:
            name = self._bases[name]
        return name

    def _bytes(self, value: Value) -> int:
        try:
            return torch.Size(value.meta.evaluate(self._symbols)[0]).numel() * value.meta.dtype.itemsize
        except NameError:  # a size that depends on tensor values
            return value.meta.nbytes

    def _name(self, op: Op) -> str:
        weight = self._weights.get(self._base(op.args[0].name))
        return op.args[0].name if weight is None else join_paths(self._prefix, weight)

    def listed(self) -> Iterator[Cast]:
        unexplained = "the code asks for it" if self._phase == "forward" else "the backward asks for it"
        for op, fate in self._fates.items():
            site, (source, target) = op.site, (x.meta.dtype for x in op.tensors)
            reason = op.reason.text if op.reason else unexplained
            where = self._phase, join_paths(self._prefix, site.module), site.call, self._name(op)
            yield Cast(*where, source, target, fate, self._bytes(op.output), reason, site.filename, site.line)

    def waste(self) -> Iterator[Waste]:
        done: set[tuple[str, torch.dtype]] = set()
        for op, fate in self._fates.items():
            key = op.args[0].name, op.output.meta.dtype
            if problem := self._problem(op, fate, key in done):
                site = op.site
                module = join_paths(self._prefix, site.module)
                yield Waste(module, problem, self._bytes(op.output), site.filename, site.line)
            done.add(key)

    def _problem(self, op: Op, fate: str, repeated: bool) -> str | None:
        source, target = (x.meta.dtype for x in op.tensors)
        readers = self._readers[op.output.name]
        if readers and all(reader.is_cast and reader.output.meta.dtype is source for reader in readers):
            trip = f"{short(source)} → {short(target)} → {short(source)}"
            if target.itemsize > source.itemsize:
                return f"cast up and straight down again ({trip})"
            return f"rounded and straight cast back ({trip}), which only loses precision"
        if fate != "cached" and op.reason and self._base(op.args[0].name) in self._weights:
            if not op.reason.cache_enabled:
                return "a weight is cast on every call, because autocast has cache_enabled=False"
            return f"a {short(source)} weight, or a slice of one, is cast to {short(target)} on every call"
        if repeated and fate == "alone":
            return f"the same value is cast to {short(target)} once more"
        return None
