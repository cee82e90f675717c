"""`check`: does the compiled model compute what eager does, on these arguments?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from thunder_amp._inspect import target
from thunder_amp._inspect.compare import Comparison, compare, severity
from thunder_amp._inspect.locate import first_different_module
from thunder_amp._inspect.report import WORST_SHOWN, Report, Table, counted, place, short
from thunder_amp._inspect.rounding import Jitter, Rounding, Spread
from thunder_amp._inspect.subject import Run, Subject
from thunder_amp._inspect.watch import non_finite
from thunder_amp._jit import jit
from thunder_amp._state import AutocastState

_OTHER_ROUNDINGS = 12
_KINDS = ("output", "gradient", "written")  # of the values in each field of a Run


@dataclass(frozen=True, repr=False)
class Verdict(Report):
    ok: bool
    module: str | None  # the first that differs; "" is the top level
    autocast: str
    comparisons: list[Comparison]

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        if self.ok:
            return "OK: the compiled model matches eager."
        return f"MISMATCH: the compiled model first differs from eager in {place(self.module)}."

    def _sections(self) -> Iterator[str | Table]:
        nouns = {"output": "output", "gradient": "gradient", "written": "changed buffer"}
        counts = {noun: sum(c.kind == kind for c in self.comparisons) for kind, noun in nouns.items()}
        compared = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
        failures = [c for c in self.comparisons if c.problem]
        yield f"Compared {compared or 'nothing'}; {len(failures) or 'none'} differ. Autocast: {self.autocast}."
        measured = [c for c in self.comparisons if c.allowed]
        if vague := sum(c.allowed > 1 and c.error != c.eager_error for c in measured):
            yield f"For {vague} of them eager is itself so far from float32 that the comparison proves little."
        shown = failures or sorted(measured, key=severity, reverse=True)
        rows = [
            (
                f"{c.name}.grad" if c.kind == "gradient" else c.name,
                short(c.dtype) if c.dtype else "",
                *(f"{x:.1e}" if c.allowed else "" for x in (c.error, c.eager_error, c.allowed)),
                c.problem or "ok",
            )
            for c in shown[:WORST_SHOWN]
        ]
        if rows:
            columns = ("value", "dtype", "compiled>", "eager>", "allowed>", "verdict")
            note = "The numbers are relative distances from a float32 run. All values are in .comparisons."
            yield Table("Differences" if failures else "Closest to their limits", columns, rows, note)


def _compared(subject: Subject, got: Run, eager: Run, exact: Run, rounding: float) -> list[Comparison]:
    def judge(references: list[dict[str, Any]]) -> list[Comparison]:
        comparisons = []
        for kind, *runs, reference in zip(_KINDS, got, eager, exact, references, strict=True):
            comparisons += compare(kind, *runs, rounding=rounding, reference=reference)
        return comparisons

    comparisons = judge([{}, {}, {}])
    # One rounding can tip a ReLU or a router, and so change a gradient by much. As far as eager's can, that is honest.
    spreads = [Spread(values) for values in exact]
    for seed in range(_OTHER_ROUNDINGS if rounding else 0):
        if not any(c.problem and c.allowed for c in comparisons):
            break
        other = subject.eagerly(watcher=lambda _: Jitter(seed))  # noqa: B023
        for spread, values in zip(spreads, other, strict=True):
            spread.widen(values)
        again = judge([spread.nearest(values) for spread, values in zip(spreads, got, strict=True)])
        pairs = zip(comparisons, again, strict=True)
        comparisons = [new if old.problem and not new.problem else old for old, new in pairs]
    return comparisons


def check(model: Any, /, *args: Any, **kwargs: Any) -> Verdict:
    """Compare `model(*args, **kwargs)`, compiled, with eager under the current autocast state.

    Dtypes must be equal. Outputs, gradients and changed buffers may lie about as far from a float32 run as eager's do.
    The result has `.ok`, and `.module` names the first module that differs. A plain model is compiled for the purpose.
    Weights, gradients, buffers and random state stay as they were.
    """
    subject, rounding = Subject(model, args, kwargs), Rounding()
    is_compiled = subject.options is not None or target.last_compilers(model) or target.compiled_parts(model)
    # As under a GradScaler: float16 gradients that have underflowed in both runs would agree whatever the fault.
    for scale in (4096.0, 64.0, 1.0):
        subject.loss_scale = scale
        eager = subject.eagerly(watcher=lambda _: rounding)
        if not non_finite(eager.gradients.values()):
            break
    exact = subject.eagerly(float32=True)
    got = subject.compiled(model if is_compiled else jit(model))
    comparisons = _compared(subject, got, eager, exact, rounding.size)
    failures = [comparison for comparison in comparisons if comparison.problem]
    module = first_different_module(subject, model, failures, rounding.size) if failures else None
    return Verdict(not failures, module, str(AutocastState.read()), comparisons)
