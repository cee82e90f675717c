"""Tells from a low-precision run and a float32 run what went wrong first, and whose fault it is."""

import math
from dataclasses import dataclass, field

import torch

from thunder_amp._inspect.subject import Run, Subject
from thunder_amp._inspect.watch import LOW, Findings, Incident, OverflowWatch, lost_share, non_finite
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
    incident: Incident | None = None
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


def _is_a_cause(incident: Incident) -> bool:
    """It neither hands on what it was given, nor is a mask's -inf."""
    if incident.tensor is not None:
        return incident.kinds != {"-inf"}
    return incident.from_finite and not incident.is_mask


def _fault_of_float32(exact: Observation) -> Diagnosis | None:
    incidents = exact.findings.incidents
    made = list(filter(_is_a_cause, incidents))
    if not exact.kinds - {"-inf"} and not (exact.kinds and any("-inf" in incident.kinds for incident in made)):
        return None
    if not made:  # then the -inf that came in was no mask
        made = [incident for incident in incidents if incident.tensor is not None]
    elif not non_finite(exact.run.outputs.values()):  # what the forward made, it also absorbed
        made = [incident for incident in made if incident.phase == "backward"] or made
    nan_inputs = [incident for incident in made if incident.tensor is not None and "nan" in incident.kinds]
    incident = next(iter(nan_inputs or made or incidents[-1:]), None)
    if incident is not None and incident.tensor is not None:
        return Diagnosis("input", incident)
    # The model's own `.half()` overflows whatever autocast does.
    return Diagnosis("overflow" if incident is not None and incident.dtype in LOW else "float32", incident)


def _first_overflow(low: Observation, exact: Observation, broken: bool) -> Incident | None:
    harmless = {incident.key for incident in exact.findings.incidents if incident.dtype not in LOW}
    mask = None
    for incident in low.findings.incidents:
        if incident.key in harmless:
            continue
        if incident.is_mask:
            mask = incident
        elif incident.from_finite and (broken or incident.dtype in LOW):
            return incident
        elif broken:
            return mask or incident
    return (mask or next(iter(low.findings.incidents), None)) if broken else None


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
    if (incident := _first_overflow(low, exact, broken)) is not None or broken:
        return Diagnosis("overflow", incident, absorbed=not broken)
    # A zero may also come from a ReLU that rounding tipped, so some op must be seen to flush.
    if flushes := low.findings.flushes:
        if flushed := _flushed(low.run, exact.run):
            incident = max(flushes, key=lambda incident: min(incident.lost, _TOO_MUCH_LOST))
            return Diagnosis("underflow", incident, flushed=flushed)
    return Diagnosis()
