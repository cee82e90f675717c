"""`check`: does the compiled model compute what eager does, on these arguments?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_amp._capture.tensors.overrides import tensors_in
from thunder_amp._inspect import target
from thunder_amp._inspect.compare import Comparison, compare, severity
from thunder_amp._inspect.locate import first_different_module
from thunder_amp._inspect.report import Report, Table, counted, place, short
from thunder_amp._inspect.subject import Subject
from thunder_amp._jit.api import jit
from thunder_amp._state import AutocastState

_MOST_ROWS = 8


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
        shown = failures or sorted(measured, key=lambda c: -severity(c.error, c.allowed))
        rows = [
            (
                c.name if c.kind == "output" else f"{c.name}{'.grad' * (c.kind == 'gradient')}",
                short(c.dtype) if c.dtype else "",
                *(f"{x:.1e}" if c.allowed else "" for x in (c.error, c.eager_error, c.allowed)),
                c.problem or "ok",
            )
            for c in shown[:_MOST_ROWS]
        ]
        if rows:
            columns = ("value", "dtype", "compiled>", "eager>", "allowed>", "verdict")
            note = "The numbers are relative distances from a float32 run. All values are in .comparisons."
            yield Table("Differences" if failures else "Closest to their limits", columns, rows, note)


class _Rounding(TorchDispatchMode):
    """The size of one rounding in the lowest precision that any op returns."""

    size = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            for x in tensors_in(result):
                if x.dtype in (torch.float16, torch.bfloat16):
                    self.size = max(self.size, torch.finfo(x.dtype).eps)
        return result


def check(model: Any, /, *args: Any, **kwargs: Any) -> Verdict:
    """Compare `model(*args, **kwargs)`, compiled, with eager under the current autocast state.

    Dtypes must be equal. Outputs, gradients and changed buffers may lie about as far from a float32 run as eager's do.
    The result has `.ok`, and `.module` names the first module that differs. A plain model is compiled for the purpose.
    Weights, gradients, buffers and random state stay as they were.
    """
    subject, rounding = Subject(model, args, kwargs), _Rounding()
    is_compiled = subject.options is not None or target.last_compilers(model)
    eager = subject.eagerly(watcher=lambda _: rounding)
    exact = subject.eagerly(float32=True)
    got = subject.compiled(model if is_compiled else jit(model))
    comparisons = [
        *compare("output", got.outputs, eager.outputs, exact.outputs, rounding.size),
        *compare("gradient", got.gradients, eager.gradients, exact.gradients, rounding.size),
        *compare("written", got.written, eager.written, exact.written, rounding.size),
    ]
    failures = [comparison for comparison in comparisons if comparison.problem]
    module = first_different_module(subject, failures, rounding.size) if failures else None
    return Verdict(not failures, module, str(AutocastState.read()), comparisons)
