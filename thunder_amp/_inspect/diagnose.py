"""Tells from a low-precision run and a float32 run what went wrong first, and whose fault it is."""

import math
from dataclasses import dataclass, field

import torch

from thunder_amp._inspect.subject import Run, Subject
from thunder_amp._inspect.watch import LOW, Event, Findings, OverflowWatch, lost_share, non_finite
from thunder_amp._policy import Policy

_TOO_MUCH_LOST = 0.1


@dataclass
class Observation:
    run: Run
    findings: Findings

    @property
    def kinds(self) -> frozenset[str]:
        return kinds_in(self.run)


@dataclass
class Diagnosis:
    cause: str | None = None  # "overflow", "underflow", "input" or "float32"
    event: Event | None = None
    absorbed: bool = False  # the results are finite all the same
    flushed: dict[str, float] = field(default_factory=dict)


def observe(subject: Subject, policy: Policy | None = None, *, float32: bool = False) -> Observation:
    findings = Findings()
    run = subject.eagerly(
        policy, float32=float32, watcher=lambda eager: OverflowWatch(eager, subject.outside, findings)
    )
    return Observation(run, findings)


def _results(run: Run) -> list[object]:
    return [*run.outputs.values(), *run.gradients.values(), *run.written.values()]


def kinds_in(run: Run) -> frozenset[str]:
    return non_finite(_results(run))


def is_broken(run: Run, exact: Run) -> bool:
    """Whether `run` has inf or NaN, other than the -inf that float32 has too, as masked logits do."""

    def masked(run: Run) -> int:
        return sum(int((x == -math.inf).sum()) for x in _results(run) if non_finite([x]) and torch.is_tensor(x))

    kinds = kinds_in(run)
    return bool(kinds - {"-inf"}) or bool(kinds and masked(run) > masked(exact))


def _fault_of_float32(exact: Observation) -> Diagnosis | None:
    events = exact.findings.events
    made = [e for e in events if (e.kinds != {"-inf"} if e.tensor is not None else e.from_finite and not e.is_mask)]
    if not exact.kinds - {"-inf"} and not (exact.kinds and any("-inf" in event.kinds for event in made)):
        return None
    if not made:  # then the -inf that came in was no mask
        made = [event for event in events if event.tensor is not None]
    elif not non_finite(exact.run.outputs.values()):  # what the forward made, it also absorbed
        made = [event for event in made if event.phase == "backward"] or made
    event = next(iter([e for e in made if e.tensor is not None and "nan" in e.kinds] or made or events[::-1]), None)
    if event is not None and event.tensor is not None:
        return Diagnosis("input", event)
    # The model's own `.half()` overflows whatever autocast does.
    return Diagnosis("overflow" if event is not None and event.dtype in LOW else "float32", event)


def _first_overflow(low: Observation, exact: Observation, broken: bool) -> Event | None:
    harmless = {event.key for event in exact.findings.events if event.dtype not in LOW}
    mask = None
    for event in low.findings.events:
        if event.key in harmless:
            continue
        if event.is_mask:
            mask = event
        elif event.from_finite and (broken or event.dtype in LOW):
            return event
        elif broken:
            return mask or event
    return (mask or next(iter(low.findings.events), None)) if broken else None


def _flushed(low: Run, exact: Run) -> dict[str, float]:
    shares = {}
    for name, grad in low.gradients.items():
        if grad is not None and (reference := exact.gradients.get(name)) is not None:
            shares[name] = lost_share(grad.to_dense(), reference.to_dense())
    return {name: share for name, share in shares.items() if share > _TOO_MUCH_LOST}


def diagnose(low: Observation, exact: Observation) -> Diagnosis:
    if low.kinds and (fault := _fault_of_float32(exact)) is not None:
        return fault
    broken = is_broken(low.run, exact.run)
    if (event := _first_overflow(low, exact, broken)) is not None or broken:
        return Diagnosis("overflow", event, absorbed=not broken)
    # A zero may also come from a ReLU that rounding tipped, so some op must be seen to flush.
    if flushes := low.findings.flushes:
        if flushed := _flushed(low.run, exact.run):
            event = max(flushes, key=lambda event: min(event.lost, _TOO_MUCH_LOST))
            return Diagnosis("underflow", event, flushed=flushed)
    return Diagnosis()
