"""Time per step beside eager autocast, torch.compile and stock Thunder, interleaved in one run.

    python benchmarks/speed.py [WORKLOAD ...] [--peers eager compile frozen thunder] [--seconds 10] [--chart FILE]

Each round times every contender in turn, so that a busy moment hurts all alike. The figure is the median round.
"""

import argparse
import functools
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import thunder
import torch
from rich.console import Console
from rich.table import Table
from torch._inductor import config as inductor_config
from workloads import WORKLOADS, distilgpt2

import thunder_amp

Compiler = Callable[[Any], Any]
GENERATION, NEW_TOKENS = "gpt2-generate", 16
COMPILERS: dict[str, Compiler] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "frozen": torch.compile,  # with freezing=True, which ignores later changes of the weights
    "thunder": thunder.jit,
    # Pretrained weights are mapped from a file, where writes cannot be watched; "always" keeps their copies too.
    "thunder_amp": functools.partial(thunder_amp.jit, weight_cache="always"),
}


def generation(compiler: Compiler) -> Callable[[], Any]:
    model, prompt = distilgpt2().eval(), torch.arange(100, 108)[None]
    if isinstance(compiler, functools.partial):
        model = compiler(model)
    else:  # the others' wrappers would pass generate() on to the uncompiled model
        model.forward = compiler(model.forward)

    def generate() -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)

    return generate


def warmed_up(name: str, contender: str) -> tuple[Callable[[], Any], float] | None:
    """A step that has been compiled, and roughly its time. None if this contender cannot run the workload."""
    compiler = COMPILERS[contender]
    slow = name == GENERATION or WORKLOADS[name].pretrained
    if contender == "thunder_amp" and not slow:
        compiler = thunder_amp.jit
    try:
        with inductor_config.patch(freezing=contender == "frozen"):
            step = generation(compiler) if name == GENERATION else WORKLOADS[name].prepare(compiler)
            for _ in range(1 if contender == "eager" and slow else 2 if slow else 3):
                start = time.perf_counter()
                step()
    except Exception as error:
        if contender == "thunder_amp":
            raise
        print(f"{contender} fails on {name}: {type(error).__name__}")
        return None
    return step, time.perf_counter() - start


def measure(name: str, peers: list[str], seconds: float) -> dict[str, float]:
    """Seconds per step (per token, for generation) of each contender that can run the workload."""
    torch._dynamo.reset()
    training = name != GENERATION and WORKLOADS[name].training
    names = [peer for peer in peers if peer != "frozen" or not training] + ["thunder_amp"]
    steps = {contender: ready for contender in names if (ready := warmed_up(name, contender))}
    rounds: dict[str, list[float]] = {contender: [] for contender in steps}
    end = time.perf_counter() + seconds
    while len(rounds["thunder_amp"]) < 3 or time.perf_counter() < end:
        for contender, (step, estimate) in steps.items():
            repeats = max(1, int(0.05 / estimate))
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            rounds[contender].append((time.perf_counter() - start) / repeats)
    per = NEW_TOKENS if name == GENERATION else 1
    return {contender: statistics.median(times) / per for contender, times in rounds.items()}


def speed_ups(times: dict[str, float]) -> dict[str, float]:
    """Each contender's speed as a multiple of the faster of eager and torch.compile."""
    best = min(times[peer] for peer in ("eager", "compile") if peer in times)
    return {contender: best / seconds for contender, seconds in times.items()}


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.7 * len(results) + 1), layout="constrained")
    colours = ("#bbbbbb", "#888888", "#66ccee", "#ccbb44", "#aa3377")
    for offset, (contender, colour) in enumerate(zip(COMPILERS, colours, strict=True)):
        ratios = {row: speed_ups(t)[contender] for row, t in enumerate(results.values()) if contender in t}
        widths = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh([row + 0.17 * offset for row in ratios], widths, 0.16, left=1, color=colour, label=contender)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], fontsize=7, padding=2)
    axes.set_yticks([row + 0.34 for row in range(len(results))], list(results))
    axes.set(xscale="log", xlabel="speed as a multiple of the faster of eager and torch.compile")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    everything, peers = [*WORKLOADS, GENERATION], [name for name in COMPILERS if name != "thunder_amp"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(everything))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--seconds", type=float, default=10, help="for each workload, after compilation")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the ratios in")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(everything):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore", DeprecationWarning)
    contenders = [*dict.fromkeys(["eager", *arguments.peers]), "thunder_amp"]

    native = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    title = f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads, native bf16: {native}"
    table, results = Table("workload", *contenders, title=title, caption="ms per step (speed-up)"), {}
    for name in arguments.workloads or everything:
        times = results[name] = measure(name, contenders[:-1], arguments.seconds)
        ratios = speed_ups(times)
        cells = [f"{times[c] * 1e3:.4g} ({ratios[c]:.2f})" if c in times else "-" for c in contenders]
        table.add_row(name, *cells)
        print(name, *cells, sep=" | ", flush=True)
    Console(width=130).print(table)
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
