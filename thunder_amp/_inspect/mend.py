"""Searches for a small Policy that ends an overflow or an underflow, by trying it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch

from thunder_amp._errors import UnsupportedError
from thunder_amp._inspect.diagnose import Diagnosis, Observation, diagnose, is_broken, observe
from thunder_amp._inspect.report import family, pattern
from thunder_amp._inspect.subject import Subject
from thunder_amp._inspect.watch import Incident
from thunder_amp._jit import jit
from thunder_amp._policy import Policy

_MOST_TRIES = 16
_CAST = str(torch.ops.aten._to_copy.default)


def _candidates(incident: Incident, roots: list[str]) -> Iterator[str]:
    """Keys that may cover `incident`, the smallest first."""
    path = incident.site.module or ""
    if incident.neighbour and incident.phase == "backward" and incident.operator == _CAST:
        yield incident.neighbour  # a gradient is cast to the dtype of that module's output
    if path and not (path in roots and incident.neighbour):
        yield path
    else:
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # no op that a policy can name
            op = getattr(torch.nn.functional, incident.site.call, None) or getattr(torch.Tensor, incident.site.call)
            yield from Policy({op: torch.float32}).to_dict()
    if incident.neighbour:
        yield incident.neighbour
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _keys(paths: list[str]) -> list[str]:
    """What fails in two layers of a stack is mended in all, which saves a run for each of the others."""
    families = defaultdict(list)
    for path in paths:
        if not any(other != path and (not other or path.startswith(f"{other}.")) for other in paths):
            families[family(path)].append(path)
    return [pattern(members) for members in families.values()]


def find_policy(subject: Subject, exact: Observation, first: Diagnosis) -> tuple[Policy, Diagnosis] | None:
    """The model's own policy with the keys that mend `first`, and what is still wrong under it."""

    def policy_of(keys: list[str]) -> Policy:
        return subject.policy | dict.fromkeys(keys, torch.float32)

    def attempt(keys: list[str]) -> Diagnosis | None:
        try:
            return diagnose(observe(subject, policy_of(keys)), exact)
        except RuntimeError:  # the model cannot mix these dtypes
            return None

    def mended(diagnosis: Diagnosis | None) -> bool:
        return diagnosis is not None and diagnosis.cause in (None, "underflow") and diagnosis.cause != first.cause

    paths: list[str] = []
    tried: set[str] = set()
    now = first
    while not mended(now):
        incident = now.incident if len(tried) < _MOST_TRIES else None
        candidates = _candidates(incident, subject.paths.roots) if incident else [""]
        if (path := next((path for path in candidates if path not in tried), None)) is None:
            return None
        tried.add(path)
        if (after := attempt(_keys([*paths, path]))) is not None:
            paths, now = [*paths, path], after
    keys = _keys(paths)
    for key in keys[:-1]:  # a later key may have made an earlier one needless
        fewer = [other for other in keys if other != key]
        if (after := attempt(fewer)) is not None and mended(after):
            keys, now = fewer, after
    return policy_of(keys), now


def holds_when_compiled(subject: Subject, exact: Observation, policy: Policy) -> bool | None:
    """None if the model cannot be traced whole. Fusion is left out: it is slow to compile and only rounds less."""
    if subject.is_wrapped:  # the wrapper may be what opens the region, and cannot be put round another compilation
        return None
    try:
        whole = jit(subject.plain, policy=policy, executors=["torch"], fullgraph=True)
        return not is_broken(subject.compiled(whole), exact.run)
    except UnsupportedError:
        return None
