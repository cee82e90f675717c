"""Time per step beside eager PyTorch and torch.compile, interleaved in one run.

    python benchmarks/speed.py [WORKLOAD ... | --others] [--peers ...] [--seconds 10]
                               [--caching-allocator] [--chart FILE]

Each round times every contender in turn, so that a busy moment hurts all alike. The figure is the median round.
"""

import argparse
import gc
import os
import platform
import resource
import statistics
import sys
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import thunder
import torch
from limits import best_of, machine_limits, work_of
from other_workloads import OTHER_WORKLOADS
from torch._inductor import config as inductor_config
from workloads import WORKLOADS, Compiler, Step

import thunder_amp
from thunder_amp._torch import onednn


class Contender(NamedTuple):
    compiler: Compiler
    autocast: bool = True
    freezes: bool = False  # it ignores later changes of the weights, and so cannot train


BY_NAME = WORKLOADS | OTHER_WORKLOADS
OURS = "thunder_amp"
CONTENDERS = {
    "eager": Contender(lambda model: model),
    "compile": Contender(torch.compile),
    "float32": Contender(lambda model: model, autocast=False),
    "float32-compile": Contender(torch.compile, autocast=False),
    "frozen": Contender(torch.compile, freezes=True),
    "thunder": Contender(thunder.jit),
    OURS: Contender(thunder_amp.jit),
}
# With AVX-512 alone, oneDNN says that it supports bfloat16, but only emulates it.
IS_EMULATED = onednn.has_wide_vectors_only() and not onednn.has_bfloat16_vectors()
HAS_BFLOAT16 = onednn.multiplies(torch.bfloat16) and not IS_EMULATED
# What a user of this machine would choose between.
RIVALS = ["eager", "compile"] + ([] if HAS_BFLOAT16 else ["float32", "float32-compile"])
# With these, glibc keeps the memory that is freed.
CACHING_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_TOP_PAD_": str(1 << 28)}
WARM_UP_STEPS = 4


@dataclass
class Timing:
    step: Step
    repeats: int
    seconds: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)

    def run_round(self) -> None:
        faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        for _ in range(self.repeats):
            self.step()
        self.seconds.append((time.perf_counter() - start) / self.repeats)
        self.faults.append((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / self.repeats)


def warmed_up(name: str, contender: str) -> Timing | None:
    """None if this contender cannot run the workload."""
    compiler, autocast, freezes = CONTENDERS[contender]
    if freezes and BY_NAME[name].training:
        return None
    try:
        with inductor_config.patch(freezing=freezes):
            step = BY_NAME[name].prepare(compiler, autocast)
            for _ in range(WARM_UP_STEPS):
                start = time.perf_counter()
                step()
    except Exception as error:
        if contender == OURS:
            raise
        print(f"{contender} fails on {name}: {type(error).__name__}", file=sys.stderr)
        return None
    return Timing(step, repeats=max(1, int(0.05 / (time.perf_counter() - start))))


def measure(name: str, contenders: list[str], seconds: float) -> dict[str, Timing]:
    torch._dynamo.reset()
    thunder_amp.clear_cache()
    gc.collect()
    timings = {contender: timing for contender in contenders if (timing := warmed_up(name, contender))}
    end = time.perf_counter() + seconds
    while len(timings[OURS].seconds) < 5 or time.perf_counter() < end:
        for timing in timings.values():
            timing.run_round()
    return timings


def speed_ups(times: dict[str, float]) -> dict[str, float]:
    """Each contender's speed as a multiple of the fastest rival's."""
    best = min(times[rival] for rival in RIVALS if rival in times)
    return {contender: best / seconds for contender, seconds in times.items()}


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.7 * len(results) + 1), layout="constrained")
    colours = ("#bbbbbb", "#888888", "#ccbb44", "#ee8866", "#66ccee", "#228833", "#aa3377")
    shown = [pair for pair in zip(CONTENDERS, colours, strict=True) if any(pair[0] in t for t in results.values())]
    pitch = 0.85 / len(shown)
    for offset, (contender, colour) in enumerate(shown):
        ratios = {row: speed_ups(t)[contender] for row, t in enumerate(results.values()) if contender in t}
        widths = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh([row + pitch * offset for row in ratios], widths, pitch, left=1, color=colour, label=contender)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], fontsize=7, padding=2)
    axes.set_yticks([row + pitch * (len(shown) - 1) / 2 for row in range(len(results))], list(results))
    axes.set(xscale="log", xlabel="speed as a multiple of the faster of eager and torch.compile")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    peers = [name for name in CONTENDERS if name != OURS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(BY_NAME))
    parser.add_argument("--others", action="store_true", help="run the models of other_workloads.py")
    parser.add_argument("--peers", nargs="+", choices=peers, default=[*RIVALS, "float32", "frozen"])
    parser.add_argument("--seconds", type=float, default=10, help="for each workload, after compilation")
    parser.add_argument("--caching-allocator", action="store_true", help="have glibc keep freed memory, for all")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the ratios in")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(BY_NAME):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.caching_allocator and not CACHING_ALLOCATOR.items() <= os.environ.items():
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))  # OMP_PROC_BIND has left this thread one core
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **CACHING_ALLOCATOR})
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("error", thunder_amp.FallbackWarning)
    contenders = [*dict.fromkeys(["eager", *arguments.peers]), OURS]
    results, work, faults, measured_limits = {}, {}, {}, []
    for name in arguments.workloads or (OTHER_WORKLOADS if arguments.others else WORKLOADS):
        timings = measure(name, contenders, arguments.seconds)
        results[name] = {contender: statistics.median(t.seconds) for contender, t in timings.items()}
        work[name], faults[name] = work_of(timings["eager"].step), statistics.median(timings[OURS].faults)
        del timings
        # Again and again, since one measurement may fall into a slow moment.
        measured_limits.append(machine_limits([torch.float32, torch.bfloat16] if HAS_BFLOAT16 else [torch.float32]))
        print(f"{name}: {speed_ups(results[name])[OURS]:.2f}, at {measured_limits[-1]}", file=sys.stderr)
    limits = best_of(measured_limits)
    print(
        f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads, {limits}; ms per step\n"
    )
    columns = [*contenders, "Speed-up", "Of the limit", "Page faults"]
    print(f"| Workload | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, times in results.items():
        cells = [f"{times[contender] * 1e3:.4g}" if contender in times else "" for contender in contenders]
        share = work[name].least_seconds(limits) / times[OURS]
        cells += [f"{speed_ups(times)[OURS]:.2f}", f"{share:.0%}", f"{faults[name]:.0f}"]
        print(f"| {BY_NAME[name].description} | {' | '.join(cells)} |")
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
