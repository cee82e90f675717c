"""`explain`: what ran in which dtype in the last call, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._inspect.casts import Cast, Casts, Waste
from thunder_amp._inspect.report import Report, Table, counted, family, line_of, pattern, place, short, size
from thunder_amp._inspect.target import last_compilers
from thunder_amp._ir import Op, Rule, Trace, Value
from thunder_amp._jit import Compiler, Stats
from thunder_amp._paths import join_paths
from thunder_amp._torch.dynamo import OptimizedModule
from thunder_amp._torch.modules import wrapped_by_dynamo

_FATES = ("cached", "fused", "batched", "alone")
_MOST_CALLS_SHOWN = 25  # beyond this, the calls that merely follow their inputs are not printed


@dataclass(frozen=True)
class Call:
    """One torch call that takes or makes a floating-point tensor, and is more than a view."""

    module: str
    call: str
    inputs: tuple[torch.dtype, ...]  # before autocast's casts
    outputs: tuple[torch.dtype, ...]
    rule: str
    override: str | None  # the key of the Policy
    filename: str | None
    line: int | None


@dataclass(frozen=True)
class EagerPart:
    """A module, or the function itself, whose own code ran eagerly. The modules inside may have been compiled."""

    module: str
    cause: str
    cause_in: str  # the path of the module that holds the line
    filename: str | None
    line: int | None


@dataclass(frozen=True)
class UnfusedRegion:
    """A region of the trace that ran op by op."""

    phase: str  # "forward" or "backward"
    module: str
    region: str
    cause: str
    filename: str | None
    line: int | None


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    name: str
    totals: dict[str, Any]
    calls: list[Call]
    casts: list[Cast]
    waste: list[Waste]
    recompilations: list[str]
    eager: list[EagerPart]
    unused_keys: list[str]  # those of the Policy that decided nothing
    unfused: list[UnfusedRegion]

    def _headline(self) -> str:
        dtypes = ", ".join(f"{count} in {name}" for name, count in self.totals["calls_by_dtype"].items())
        headline = f"{self.name}: {counted(len(self.calls), 'floating-point call')}"
        return f"{headline} ({dtypes})" if dtypes else headline

    def _sections(self) -> Iterator[str | Table]:
        for phase, fates in self.totals["casts"].items():
            parts = [f"{total['count']} {how} ({size(total['bytes'])})" for how, total in fates.items()]
            yield f"Casts in the {phase}: {', '.join(parts) or 'none'}"
        yield f"Wasted casts: {len(self.waste) or 'none'}. Compilations: {self.totals['compilations']}."
        if self.eager:
            groups = _grouped(self.eager, "cause")
            causes = [(module, group[0].cause, line) for module, line, group in groups]
            yield Table("Ran eagerly", ("module", "because", "line"), causes, headed=True)
        elif self.totals["eager_calls"]:
            yield f"{counted(self.totals['eager_calls'], 'call')} ran eagerly; this is the last that ran compiled."
        if self.unfused:
            groups = _grouped(self.unfused, "cause")
            rows = [(module, str(len(group)), group[0].cause, line) for module, line, group in groups]
            yield Table("Ran unfused", ("module", "regions>", "because", "line"), rows, headed=True)
        if self.unused_keys:
            yield f"These keys of the policy decided nothing in this call: {', '.join(map(repr, self.unused_keys))}"
        if self.recompilations:
            reasons = [(why, str(count)) for why, count in Counter(self.recompilations).items()]
            yield Table("Recompilations", ("because", "times>"), reasons)
        if self.waste:
            groups = _grouped(self.waste, "problem")
            wasted = [(module, str(len(some)), some[0].problem, _bytes(some), line) for module, line, some in groups]
            yield Table("Waste", ("module", "times>", "problem", "bytes>", "line"), wasted, headed=True)
        if self.calls:
            yield self._table()

    def _table(self) -> Table:
        casts: dict[Any, list[Cast]] = defaultdict(list)
        for cast in self.casts:
            casts[cast.phase, cast.module, cast.call, cast.filename, cast.line].append(cast)
        groups = _grouped(self.calls, "call", "inputs", "outputs", "rule", "override")
        rows, hidden = [], 0
        for module, line, group in groups:
            first = group[0]
            own = [x for c in group for x in casts.pop(("forward", c.module, c.call, c.filename, c.line), ())]
            is_touched = own or first.rule in (Rule.AUTOCAST.value, Rule.OVERRIDE.value)
            if len(groups) > _MOST_CALLS_SHOWN and not is_touched:
                hidden += len(group)
                continue
            dtypes = " → ".join(" ".join(dict.fromkeys(map(short, side))) for side in (first.inputs, first.outputs))
            rule = first.rule if first.override is None else f"override\n{first.override!r}"
            by_fate = {how: [cast for cast in own if cast.how == how] for how in _FATES}
            fates = "\n".join(f"{len(some)} {how} ({_bytes(some)})" for how, some in by_fate.items() if some)
            rows.append((module, first.call, str(len(group)), dtypes, rule, fates, line))
        note = f"Not shown: {counted(hidden, 'call')} that no rule or cast touched. They are in .calls."
        columns = ("module", "call", "times>", "in → out", "rule", "casts", "line")
        return Table("Calls in the forward", columns, rows, note if hidden else "", headed=True)


def _bytes(records: Iterable[Cast | Waste]) -> str:
    return size(sum(record.bytes for record in records))


def _grouped(records: Sequence[Any], *fields: str) -> list[tuple[str, str, list[Any]]]:
    """Records that differ only in the number of their layer, each group with its module and line."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    for record in records:
        key = family(record.module), line_of(record.filename, record.line), *(getattr(record, f) for f in fields)
        groups[key].append(record)
    return [(place(pattern(x.module for x in group)), key[1], group) for key, group in groups.items()]


def _calls(captured: Trace, prefix: str) -> Iterator[Call]:
    for op in captured.ops:
        inputs, outputs = (
            tuple(x.meta.dtype for x in side if isinstance(x, Value)) for side in (op.inputs, op.outputs)
        )
        computes = not all(part.is_view for part in op.subsymbols)
        if computes and any(dtype.is_floating_point for dtype in (*inputs, *outputs)):
            site, module = op.site, join_paths(prefix, op.site.module)
            yield Call(module, site.call, inputs, outputs, site.rule.value, site.override, site.filename, site.line)


def _unfused(finished: Trace, phase: str, prefix: str) -> Iterator[UnfusedRegion]:
    for line in finished.bound_symbols:
        if isinstance(line, Op) and (cause := getattr(line.target, "unfused_because", None)):
            site = line.subsymbols[-1].site
            yield UnfusedRegion(phase, join_paths(prefix, site.module), line.sym.name, cause, site.filename, site.line)


def _last_call(compilers: Iterable[tuple[str, Compiler]]) -> tuple[list[tuple[str, Stats]], list[EagerPart]]:
    """What ran compiled, by path, and what did not."""
    ran, eager = [], []
    for prefix, compiler in compilers:
        stats = compiler.stats
        if stats.last_entry is not None:
            ran.append((prefix, stats))
        elif stats.last_split is not None:
            ran += [(join_paths(prefix, path), part) for path, part in stats.last_split.compiled.items()]
            for path, reason in stats.last_split.eager.items():
                module, site = join_paths(prefix, path), reason.site
                eager.append(EagerPart(module, reason.cause, join_paths(module, site.module), site.filename, site.line))
    return ran, eager


def _totals_by_fate(casts: list[Cast], phases: list[str]) -> dict[str, dict[str, dict[str, int]]]:
    totals: dict[str, dict[str, dict[str, int]]] = {phase: {} for phase in phases}
    for cast in sorted(casts, key=lambda cast: _FATES.index(cast.how)):
        total = totals[cast.phase].setdefault(cast.how, {"count": 0, "bytes": 0})
        total["count"] += 1
        total["bytes"] += cast.bytes
    return totals


def explain(compiled: Any, /) -> Explanation:
    """Report on the last call of a compiled function or module: dtypes, rules, casts, waste and recompilations.

    Print the result, or read its `.totals`, `.calls`, `.casts`, `.waste`, `.recompilations`, `.eager` and `.unfused`.
    """
    found = last_compilers(compiled)
    ran, eager = _last_call(found)
    if not ran and not eager:
        raise ValueError(
            "explain() reports on the last call of something that thunder_amp compiled, and there has been none. "
            "Compile it with thunder_amp.jit, call it under torch.autocast, and pass what jit returned."
        )
    calls: list[Call] = []
    casts: list[Cast] = []
    waste: list[Waste] = []
    unfused: list[UnfusedRegion] = []
    phases = ["forward"]
    stats: Any
    for prefix, stats in ran:
        calls += _calls(stats.last_traces[0], prefix)
        about = prefix, stats.last_entry.weights, stats.last_sizes
        forward = Casts(stats.last_traces[-1], "forward", *about)
        casts += forward.listed()
        waste += forward.waste()
        unfused += _unfused(stats.last_traces[-1], "forward", prefix)
        if stats.last_backward_traces:
            casts += Casts(stats.last_backward_traces[-1], "backward", *about).listed()
            unfused += _unfused(stats.last_backward_traces[-1], "backward", prefix)
            phases.append("backward")
    compilers = list(dict.fromkeys(compiler for _, compiler in found))
    dtypes = (next(x for x in (*call.outputs, *call.inputs) if x.is_floating_point) for call in calls)
    totals = {
        "calls_by_dtype": dict(Counter(map(short, dtypes)).most_common()),
        "casts": _totals_by_fate(casts, phases),
        "compilations": sum(compiler.stats.cache_misses for compiler in compilers),
        "eager_calls": sum(compiler.stats.eager_calls for compiler in compilers),
    }
    keys = dict.fromkeys(key for c in compilers if c.options.policy for key in c.options.policy.to_dict())
    used = set(keys) if eager else {call.override for call in calls}  # what eager code used is not known
    all_stats = dict.fromkeys([*(compiler.stats for compiler in compilers), *(stats for _, stats in ran)])
    recompilations = [why for stats in all_stats for why in stats.recompilations]
    original = wrapped_by_dynamo(compiled) if isinstance(compiled, OptimizedModule) else compiled
    name = getattr(original, "__name__", type(original).__name__)
    unused_keys = [key for key in keys if key not in used]
    return Explanation(name, totals, calls, casts, waste, recompilations, eager, unused_keys, unfused)
