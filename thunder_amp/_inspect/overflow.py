"""`find_overflow`: where an inf, a NaN or a vanished gradient comes from, and a Policy that ends it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from thunder_amp._inspect.diagnose import diagnose, observe
from thunder_amp._inspect.mend import find_policy, holds_when_compiled
from thunder_amp._inspect.plot import Range, plot_ranges, ranges_by_module
from thunder_amp._inspect.report import WORST_SHOWN, Report, Table, counted, place, short
from thunder_amp._inspect.subject import Subject
from thunder_amp._inspect.watch import LOW
from thunder_amp._policy import Policy
from thunder_amp._torch.dispatch import is_any_autocast_enabled


@dataclass(frozen=True, repr=False)
class Overflow(Report):
    # "overflow" and "underflow" are faults of precision. "input": a tensor held inf or NaN before the call.
    # "float32": it happens in float32 too.
    cause: str | None = None
    module: str | None = None  # None when all is well; "" is the top level
    phase: str | None = None  # "forward" or "backward"
    op: str | None = None  # the torch call
    operator: str | None = None  # the ATen operator within it, or within its backward
    dtype: torch.dtype | None = None
    produced: list[str] = field(default_factory=list)  # of "inf", "-inf" and "nan"
    filename: str | None = None
    line: int | None = None
    largest_input: float | None = None
    largest_result: float | None = None  # had the op computed in float32
    bad_input: str | None = None
    absorbed: bool = False  # later ops hid the inf: the results are finite, but may be wrong
    policy: Policy | None = None
    region: tuple[str, torch.dtype] | None = None  # the arguments of an autocast region that the policy needs
    tried_compiled: bool = False
    flushed: dict[str, float] = field(default_factory=dict)  # the share of each gradient that became zero
    backward_from: str | None = None  # "loss" or "noise"; None if no gradient was needed
    ranges: list[Range] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.cause is None

    def plot(self, path: Any = None) -> Any:
        """A matplotlib Figure of each module's magnitudes against the limits of fp16 and bf16, saved to `path`."""
        figure = plot_ranges(self.ranges, (self.phase, self.module))
        if path is not None:
            figure.savefig(path)
        return figure

    def _headline(self) -> str:
        made = " and ".join(self.produced).replace("nan", "NaN") or "inf or NaN"
        where = f"{self.op} in {place(self.module)}"
        if self.phase == "backward":
            where = f"the backward of {where}"
        if self.cause is None:
            return "No overflow or underflow, forward or backward." if self.backward_from else "No overflow."
        if self.op is None:
            return "The results hold inf or NaN, but no torch op was seen to make them."
        return {
            "overflow": f"Overflow: {where} makes {made} in {short(self.dtype)}. In float32 it does not.",
            "underflow": f"Underflow: {where} flushes gradients to zero in {short(self.dtype)}.",
            "input": f"Bad input: {self.bad_input} holds {made} before the call. It is first read by {where}.",
            "float32": f"No fault of precision: {where} makes {made} in float32 too.",
        }[self.cause]

    def _sections(self) -> Iterator[str | Table]:
        if self.filename:
            yield f"  line:      {self.filename}:{self.line}"
        if self.operator and self.dtype and self.cause != "input":
            sizes = {"largest input": self.largest_input, "largest result in float32": self.largest_result}
            limits = torch.finfo(self.dtype)
            limit = {"smallest": limits.tiny * limits.eps} if self.cause == "underflow" else {"largest": limits.max}
            sizes |= {f"{name} {short(self.dtype)}": value for name, value in limit.items()}
            yield f"  operator:  {self.operator}"
            yield f"  values:    {', '.join(f'{name} {x:.5g}' for name, x in sizes.items() if x is not None)}"
        if self.absorbed:
            yield "Later ops hide it, so the results are finite. They may be wrong."
        if self.policy is not None:
            how = "eagerly and compiled" if self.tried_compiled else "eagerly"
            yield f"This policy ends it (tried {how}):\n  thunder_amp.{self.policy!r}"
            if self.region is not None:
                yield f"A policy acts only under autocast. Call the model inside torch.autocast{self.region}."
        elif self.cause in ("overflow", "underflow"):
            yield "No policy ends it. A policy cannot change a tensor that the model itself makes 16-bit."
        if (self.cause, self.phase, self.backward_from) == ("overflow", "backward", "loss"):
            yield "If the loss is scaled, a smaller scale may end it too."
        if self.backward_from == "noise":
            yield "There is no scalar loss, so the backward began from a random gradient of length 1."
        if self.flushed:
            worst = sorted(self.flushed.items(), key=lambda item: -item[1])[:WORST_SHOWN]
            when = "" if self.cause == "underflow" else " under that policy"
            title = f"{counted(len(self.flushed), 'gradient')} flushed to zero{when}"
            note = "Scaling the loss, as torch.amp.GradScaler does, is the usual cure. So is bfloat16."
            yield Table(title, ("gradient of", "lost>"), [(name, f"{share:.0%}") for name, share in worst], note)


def find_overflow(model: Any, /, *args: Any, **kwargs: Any) -> Overflow:
    """Find the first op of `model(*args, **kwargs)` or its backward that makes inf or NaN, or flushes gradients.

    It runs eagerly, under the current autocast state and the model's policy, and once in float32. The backward begins
    at the first scalar among the outputs. `.module` is None if all is well. For a fault of precision, `.policy` has
    been tried and ends it. Weights, gradients, buffers and random state stay as they were.
    """
    subject = Subject(model, args, kwargs, only_loss=True)
    low, exact = observe(subject), observe(subject, float32=True)
    found = diagnose(low, exact)
    backward_from = "noise" if subject.made_up_gradient else "loss"
    report = Overflow(
        found.cause,
        "" if found.cause else None,
        absorbed=found.absorbed,
        flushed=found.flushed,
        backward_from=backward_from if low.run.gradients else None,
        ranges=ranges_by_module(low.findings, exact.findings),
    )
    if (incident := found.incident) is not None:
        report = replace(
            report,
            module=incident.site.module or "",
            phase=incident.phase,
            op=incident.site.call,
            operator=incident.operator,
            dtype=incident.dtype,
            produced=sorted(incident.kinds),
            filename=incident.site.filename,
            line=incident.site.line,
            largest_input=incident.largest_input,
            largest_result=incident.largest_result,
            bad_input=None if incident.tensor is None else subject.name_of(incident.tensor),
        )
    if found.cause not in ("overflow", "underflow"):
        return report
    # A policy acts only under autocast. For 16-bit weights, a region of their own dtype changes little else.
    region = None if is_any_autocast_enabled() else _region_of_weights(subject)
    with torch.autocast(*region) if region else contextlib.nullcontext():
        if region:
            found = diagnose(observe(subject), exact)
        if found.cause is None:
            return replace(report, policy=subject.policy, region=region)
        if (cure := find_policy(subject, exact, found)) is not None:
            policy, remaining = cure
            if (holds := holds_when_compiled(subject, exact, policy)) is not False:
                flushed = report.flushed or remaining.flushed
                return replace(report, policy=policy, region=region, tried_compiled=bool(holds), flushed=flushed)
    return report


def _region_of_weights(subject: Subject) -> tuple[str, torch.dtype] | None:
    return next(((weight.device.type, weight.dtype) for weight in subject.weights if weight.dtype in LOW), None)
