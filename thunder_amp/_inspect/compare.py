"""Judges compiled results by how far eager's own lie from float32's."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_amp._inspect.report import short

Tensor = torch.Tensor

# Two honest runs round in different places. This is how many times eager's error the other's may be.
_LEEWAY = 3.0
_FLOAT32_NOISE = 100 * torch.finfo(torch.float32).eps  # a sum taken in another order


@dataclass(frozen=True)
class Comparison:
    """Errors are distances from the float32 run, as a share of that run's value."""

    kind: str  # "output", "gradient" or "written"
    name: str
    dtype: torch.dtype | None
    problem: str | None
    error: float = 0.0
    eager_error: float = 0.0
    allowed: float = 0.0


class _Distances(NamedTuple):
    """In one norm."""

    error: float  # of the compiled run from the float32 one
    eager_error: float
    scale: float  # of the float32 run from zero


def _describe(value: Any) -> str:
    return f"{short(value.dtype)}{list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)


def _wide(value: Any) -> Tensor:
    tensor = torch.as_tensor(value)
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.flatten().to(torch.float64)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def _norms(x: Tensor) -> tuple[float, float]:
    """The root mean square, which a slight fault everywhere moves, and the maximum, which one wrong element does."""
    return (x.norm().item() / x.numel() ** 0.5, x.abs().max().item()) if x.numel() else (0.0, 0.0)


def _measure(got: Any, eager: Any, exact: Any, reference: Any) -> str | list[_Distances]:
    """A problem, or the distances in each of `_norms`. There are none for a value that is simply right."""
    if not (isinstance(got, float) and isinstance(eager, float)) and _describe(got) != _describe(eager):
        if isinstance(got, Tensor) or isinstance(eager, Tensor) or got != exact:
            return f"{_describe(got)}, but eager has {_describe(eager)}"
    if not isinstance(eager, Tensor | float):
        return []
    if getattr(exact, "shape", None) != getattr(eager, "shape", None) or not isinstance(exact, Tensor | float):
        exact = eager
    if not _is_inexact(eager):  # rounding may tip an argmax, about as often as it does in eager
        wrong = int(((got != eager) & (got != exact)).sum())
        return f"{wrong} of {got.numel()} elements differ" if wrong > _LEEWAY * (eager != exact).sum() else []
    got, eager, exact, reference = map(_wide, (got, eager, exact, exact if reference is None else reference))
    finite = got.isfinite() & eager.isfinite()
    if not finite.all() and (wrong := int((~finite & (got != eager) & ~(got.isnan() & eager.isnan())).sum())):
        return f"inf or NaN in other places than eager's ({wrong} of {got.numel()} elements)"
    if not (finite := finite & exact.isfinite()).all():
        got, eager, exact, reference = (x[finite] for x in (got, eager, exact, reference))
    return list(map(_Distances, _norms(got - reference), _norms(eager - exact), _norms(exact)))


def compare(
    kind: str,
    got: Mapping[str, Any],
    eager: Mapping[str, Any],
    exact: Mapping[str, Any],
    *,
    rounding: float,
    reference: Mapping[str, Any] | None = None,
) -> list[Comparison]:
    """`rounding` is the relative size of one rounding in the lowest precision that the model used.

    The compiled error is measured from `reference`, if one is given, in place of `exact`.
    """
    measured = {
        name: _measure(got[name], eager[name], exact.get(name), (reference or {}).get(name))
        if name in got and name in eager
        else f"only {'eager' if name in eager else 'the compiled run'} has it"
        for name in {**eager, **got}
    }
    mean_squares = [norms[0] for norms in measured.values() if norms and not isinstance(norms, str)]
    # Eager may be lucky with one small tensor, so the others' typical error counts too.
    typical = statistics.median([x.eager_error / x.scale for x in mean_squares if x.scale] or [0.0])
    # A gradient that is zero in theory, such as that of attention's key bias, is noise in every run.
    noise = _FLOAT32_NOISE * max((x.scale for x in mean_squares), default=0.0) if kind == "gradient" else 0.0
    result = []
    for name, norms in measured.items():
        dtype = getattr(got.get(name), "dtype", None)
        if not norms or isinstance(norms, str):
            result.append(Comparison(kind, name, dtype, norms if isinstance(norms, str) else None))
            continue
        by_norm = []
        for error, eager_error, scale in norms:
            allowed = _LEEWAY * max(eager_error, typical * scale) + max(rounding, _FLOAT32_NOISE) * scale + noise
            shares = (x / (scale or 1.0) for x in (error, eager_error, allowed))
            by_norm.append(Comparison(kind, name, dtype, None if error <= allowed else "beyond rounding", *shares))
        result.append(max(by_norm, key=severity))
    return result


def severity(comparison: Comparison) -> float:
    if comparison.allowed:
        return comparison.error / comparison.allowed
    return math.inf if comparison.error else 0.0
