"""Each module's magnitudes, drawn against what float16 and bfloat16 can hold."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._inspect.report import place
from thunder_amp._inspect.watch import Findings

_HALF, _BFLOAT = torch.finfo(torch.float16), torch.finfo(torch.bfloat16)
_HALF_ZERO = _HALF.tiny * _HALF.eps
_FITS, _EXCEEDS, _WIDE = "tab:blue", "tab:red", "0.7"
_MOST_LABELS = 40


@dataclass(frozen=True)
class Range:
    """What a module's own calls produce in the float32 run: those that autocast makes 16-bit, if it has any."""

    phase: str
    module: str
    typical: float  # the median magnitude of the tensor in which that is smallest
    largest: float
    low_precision: bool


def ranges_by_module(low: Findings, exact: Findings) -> list[Range]:
    groups: dict[tuple[str, str], dict[bool, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for (phase, site), sizes in exact.ranges.items():
        is_low = (phase, site) in low.low_sites
        groups[phase, site.module or ""][is_low].append(sizes)
    ranges = []
    for key, by_precision in groups.items():
        is_low = True in by_precision
        typical, largest = zip(*by_precision[is_low], strict=True)
        ranges.append(Range(*key, min(typical), max(largest), is_low))
    return ranges


def _color(sizes: Range) -> str:
    if not sizes.low_precision:
        return _WIDE
    return _FITS if _HALF_ZERO <= sizes.largest <= _HALF.max else _EXCEEDS


def _ticks(columns: dict[str, int]) -> dict[str, int]:
    """A large model gets a label for each of its layers, not for each module."""
    ticks: dict[str, int] = {}
    for module, column in columns.items():
        layer = re.match(r".*?\.\d+\b", module) if len(columns) > _MOST_LABELS else None
        ticks.setdefault(layer[0] if layer else place(module), column)
    return dict(list(ticks.items())[:: len(ticks) // (2 * _MOST_LABELS) + 1])


def _draw_limits(axes: Any, low: float, high: float) -> None:
    axes.axhspan(_HALF.max, high, color=_EXCEEDS, alpha=0.12, lw=0, label=f"inf in fp16 (> {_HALF.max:.0f})")
    axes.axhspan(_HALF_ZERO, _HALF.tiny, color="orange", alpha=0.12, lw=0, label="subnormal in fp16")
    axes.axhspan(low, _HALF_ZERO, color="orange", alpha=0.35, lw=0, label=f"zero in fp16 (< {_HALF_ZERO:.0e})")
    beyond = ", off the chart" if _BFLOAT.tiny < low and high < _BFLOAT.max else ""
    axes.axhline(_BFLOAT.tiny, color="black", ls="--", label=f"limits of bf16 (1e-38, 3e38){beyond}")
    axes.axhline(_BFLOAT.max, color="black", ls="--")
    for color, label in ((_FITS, "fits fp16"), (_EXCEEDS, "does not fit fp16"), (_WIDE, "runs in float32")):
        axes.plot([], [], color=color, lw=3, label=label)


def plot_ranges(ranges: Sequence[Range], culprit: tuple[str | None, str | None]) -> Any:
    """`culprit` is the phase and the module to point at."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install 'thunder_amp[plot]'") from error

    columns = {module: column for column, module in enumerate(dict.fromkeys(r.module for r in ranges))}
    phases = list(dict.fromkeys(r.phase for r in ranges)) or ["forward"]
    figure = Figure(figsize=(9 if len(columns) <= _MOST_LABELS else 14, 2.5 + 3 * len(phases)), layout="constrained")
    panels = figure.subplots(len(phases), sharex=True, squeeze=False)[:, 0]
    for axes, phase in zip(panels, phases, strict=True):
        own = [r for r in ranges if r.phase == phase]
        low = min([_HALF_ZERO, *(r.typical for r in own)]) / 30
        high = max([_HALF.max, *(r.largest for r in own)]) * 300
        axes.set(yscale="log", ylim=(low, high), xlim=(-1, len(columns)))
        axes.set_ylabel(f"{'values' if phase == 'forward' else 'gradients'} in float32,\ntypical to largest")
        _draw_limits(axes, low, high)
        places, colors = [columns[r.module] for r in own], list(map(_color, own))
        axes.vlines(places, [r.typical for r in own], [r.largest for r in own], colors=colors, lw=2)
        axes.scatter(places, [r.largest for r in own], c=colors, s=12, zorder=3)
        for r in (r for r in own if (r.phase, r.module) == culprit):
            side = "left" if columns[r.module] < len(columns) / 2 else "right"
            style = {"color": _EXCEEDS, "arrowprops": {"arrowstyle": "->", "color": _EXCEEDS}, "parse_math": False}
            axes.annotate(
                place(r.module), (columns[r.module], r.largest), (columns[r.module], high / 20), ha=side, **style
            )
    ticks = _ticks(columns)
    panels[-1].set_xticks(list(ticks.values()), list(ticks), rotation=90, fontsize=8, parse_math=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, fontsize=8)
    return figure
