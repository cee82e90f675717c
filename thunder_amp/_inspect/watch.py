"""Looks at every ATen op of an eager run: where inf and NaN arise, where gradients vanish, and how large values are."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunder_amp._inspect.eager import Eager
from thunder_amp._inspect.observer import Observer
from thunder_amp._inspect.preserve import OutsideTensors
from thunder_amp._ir import Site, leaves, substitute, tensors_in
from thunder_amp._torch.dispatch import no_function_modes, suspended_dispatch_modes
from thunder_amp._torch.overloads import is_random

Tensor = torch.Tensor

LOW = (torch.float16, torch.bfloat16)
_MASK = -1e30  # no computed value is this low
_SAMPLE = 4096
_NEAR_SUBNORMAL = 1e-3  # if a tensor's largest value is above this, little of it can have been lost


@dataclass
class Incident:
    """An op that made a kind of value that it was not given, or that lost small ones."""

    phase: str
    site: Site
    operator: str
    dtype: torch.dtype
    kinds: frozenset[str] = frozenset()  # of "nan", "inf" and "-inf"
    from_finite: bool = True
    is_mask: bool = False  # -inf from what was already too low for the dtype, as when an attention mask is cast
    largest_input: float | None = None
    largest_result: float | None = None  # had the op computed in float32
    lost: float = 0.0  # the share of the result that became zero
    neighbour: str | None = None  # the module whose 16-bit output this one works on
    tensor: Tensor | None = None  # for the first read of a bad input

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the same op in another run."""
        return self.phase, self.site


@dataclass
class Findings:
    incidents: list[Incident] = field(default_factory=list)
    flushes: list[Incident] = field(default_factory=list)
    # By phase and site: the typical and the largest magnitude, and whether a result had 16 bits.
    ranges: dict[tuple[str, Site], tuple[float, float]] = field(default_factory=dict)
    low_sites: set[tuple[str, Site]] = field(default_factory=set)


def _floats(tree: Any) -> list[Tensor]:
    return [
        x
        for x in tensors_in(tree)
        if x.is_floating_point() and x.layout is torch.strided and x.numel() and x.itemsize > 1
    ]


def _extremes(x: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(x)
    return low.item(), high.item()


def non_finite(values: Iterable[Any]) -> frozenset[str]:
    values = list(values)
    kinds = {str(x) for x in values if isinstance(x, float) and not math.isfinite(x)}
    for x in _floats(values):
        kinds |= {str(extreme) for extreme in _extremes(x) if not math.isfinite(extreme)}
    return frozenset(kinds)


def _largest(tensors: Iterable[Tensor]) -> float | None:
    return max((x.abs().nan_to_num(0.0, 0.0).max().item() for x in tensors), default=None)


class OverflowWatch(Observer):
    def __init__(self, eager: Eager, outside: OutsideTensors, findings: Findings) -> None:
        super().__init__()
        self._eager, self._outside, self._findings = eager, outside, findings
        self._read: set[int] = set()
        self._last_low: list[str | None] = [None, None]  # the last two modules that returned 16 bits
        self._without_neighbour: list[Incident] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_function_modes():
            with suspended_dispatch_modes():
                self._look_at_inputs(operator, args, kwargs)
                written = _floats(self.written_by(operator, args, kwargs))
                # What an in-place op overwrites is gone afterwards.
                given = substitute(lambda x: x.clone() if any(x is y for y in written) else x, (args, kwargs))
            result = operator(*args, **kwargs)
            if not getattr(operator, "is_view", False) and "empty" not in operator.__name__:
                with suspended_dispatch_modes():
                    self._look_at_results(operator, given, _floats(result) or written)
        return result

    def _where(self) -> tuple[str, Site]:
        return "backward" if self._eager.in_backward else "forward", self._eager.site()

    def _incident(self, operator: Any, dtype: torch.dtype, **more: Any) -> Incident:
        phase, site = self._where()
        incident = Incident(phase, site, str(operator), dtype, **more)
        if self._eager.in_backward:  # the module that it takes its input from comes next
            self._without_neighbour.append(incident)
        else:
            incident.neighbour = next((path for path in reversed(self._last_low) if path != incident.site.module), None)
        return incident

    def _look_at_inputs(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not self._eager.float32 or self._eager.in_backward or operator is torch.ops.aten.lift_fresh.default:
            return
        for x in _floats((args, kwargs)):
            if id(x) not in self._read and self._outside.existed(x):
                self._read.add(id(x))
                if kinds := non_finite([x]):
                    self._findings.incidents.append(self._incident(operator, x.dtype, kinds=kinds, tensor=x))

    def _look_at_results(self, operator: Any, given: Any, results: list[Tensor]) -> None:
        module = self._eager.site().module or ""
        for incident in [incident for incident in self._without_neighbour if incident.site.module != module]:
            incident.neighbour = module
            self._without_neighbour.remove(incident)
        for index, x in enumerate(results):
            low, high = _extremes(x)
            if not (math.isfinite(low) and math.isfinite(high)):
                self._note_non_finite(operator, given, x, index)
            elif self._eager.in_backward and x.dtype is torch.float16 and max(-low, high) < _NEAR_SUBNORMAL:
                self._note_flush(operator, given, x, index)
            if self._eager.float32:
                self._note_range(x, low, high)
            elif x.dtype in LOW:
                self._findings.low_sites.add(self._where())
            if x.dtype in LOW and self._last_low[-1] != module:
                self._last_low = [self._last_low[-1], module]

    def _in_float32(self, operator: Any, given: Any, index: int) -> Tensor | None:
        if is_random(operator) and "attention" not in operator.__name__:
            return None
        args, kwargs = substitute(lambda x: x.float() if getattr(x, "dtype", None) in LOW else x, given)
        kwargs = {**kwargs, "dtype": torch.float32} if kwargs.get("dtype") in LOW else kwargs
        try:
            with torch.random.fork_rng({x.device for x in tensors_in(args) if x.is_cuda}):
                return _floats(operator(*args, **kwargs))[index]
        except (RuntimeError, IndexError):  # a kernel that takes 16 bits only
            return None

    def _note_non_finite(self, operator: Any, given: Any, x: Tensor, index: int) -> None:
        inherited = non_finite(leaves(given))
        if "nan" in inherited or not (kinds := non_finite([x]) - inherited):
            return
        lowest = min((_extremes(y)[0] for y in _floats(given)), default=0.0)
        is_mask = kinds == {"-inf"} and lowest <= 0.99 * torch.finfo(x.dtype).min
        incident = self._incident(operator, x.dtype, kinds=kinds, from_finite=not inherited, is_mask=is_mask)
        incident.largest_input = _largest(_floats(given))
        if x.dtype in LOW and (exact := self._in_float32(operator, given, index)) is not None:
            incident.largest_result = None if non_finite([exact]) else _largest([exact])
        self._findings.incidents.append(incident)

    def _note_flush(self, operator: Any, given: Any, x: Tensor, index: int) -> None:
        if not x.all() and (exact := self._in_float32(operator, given, index)) is not None:
            if (lost := lost_share(x, exact)) > 0.01:
                sizes = {"largest_input": _largest(_floats(given)), "largest_result": _largest([exact])}
                self._findings.flushes.append(self._incident(operator, x.dtype, lost=lost, **sizes))

    def _note_range(self, x: Tensor, low: float, high: float) -> None:
        if not (_MASK < low and math.isfinite(high)):
            return
        sample = x.flatten()[:: x.numel() // _SAMPLE + 1].float().abs()
        if (sample := sample[sample > 0]).numel():
            key = self._where()
            small, large = sample.median().item(), max(-low, high)
            before = self._findings.ranges.get(key, (small, large))
            self._findings.ranges[key] = min(small, before[0]), max(large, before[1])


def lost_share(low: Tensor, exact: Tensor) -> float:
    """How much of `exact`, by magnitude, is zero in `low`."""
    magnitudes = exact.abs()
    total = magnitudes.sum().item()
    return (magnitudes * (low == 0)).sum().item() / total if 0 < total < math.inf else 0.0
