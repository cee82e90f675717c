"""What cutting the backward into buckets does to memory and time, and what a double backward costs.

    python benchmarks/autograd.py [--no-fusion]

Peaks are counted as in memory.py, in the eighth step, when the kept buffers have settled.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from memory import MIB, peaks
from torch import nn

import thunder_amp
from thunder_amp._autograd import buckets

Wrap = Callable[[Any], Any]


def eight_layers() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(8)))


def training_step(wrap: Wrap, in_hooks: bool) -> Callable[[], None]:
    model, x = eight_layers(), torch.randn(64, 2048)
    compiled = wrap(lambda x: model(x))  # modules that are alike would share one trace, and so one cut
    optimizers = {weight: torch.optim.SGD([weight], 1e-3) for weight in model.parameters()}

    def update(weight: torch.Tensor) -> None:
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers if in_hooks else ():
        weight.register_post_accumulate_grad_hook(update)

    def step() -> None:
        with torch.autocast("cpu"):
            loss = compiled(x).float().square().mean()
        loss.backward()
        for weight in () if in_hooks else optimizers:
            update(weight)

    return step


def penalty_step(wrap: Wrap) -> Callable[[], None]:
    torch.manual_seed(0)
    critic = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.SiLU()) for _ in range(4)), nn.Linear(512, 1))
    compiled, x = wrap(critic), torch.randn(256, 512, requires_grad=True)

    def step() -> None:
        with torch.autocast("cpu"):
            score = compiled(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        critic.zero_grad()

    return step


def compare(title: str, steps: dict[str, Callable[[], None]]) -> None:
    """The steps take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(15):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    for name, step in steps.items():
        ratio = statistics.median(times[name]) / statistics.median(times["eager"])
        print(f"| {title} | {name} | {peaks(step, 8)[-1] / MIB:.1f} | {ratio:.2f} |", flush=True)


def warmed(step: Callable[[], None]) -> Callable[[], None]:
    step()
    step()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-fusion", action="store_true", help="run every op with torch's own kernel")
    options = {"executors": ["torch"]} if parser.parse_args().no_fusion else {}
    wraps: dict[str, Wrap] = {"eager": lambda model: model, "thunder_amp": lambda m: thunder_amp.jit(m, **options)}

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options}\n")
    print("| Step | Run by | Peak, MiB | Time over eager's |\n|---|---|--:|--:|")
    for title, in_hooks in (("optimizer after the backward", False), ("optimizer in gradient hooks", True)):
        steps = {name: warmed(training_step(wrap, in_hooks)) for name, wrap in wraps.items()}
        with mock.patch.object(buckets, "_LEAST_TO_CUT", float("inf")):
            steps["thunder_amp, as one node"] = warmed(training_step(wraps["thunder_amp"], in_hooks))
        compare(title, steps)
    compare("gradient penalty", {name: warmed(penalty_step(wrap)) for name, wrap in wraps.items()})


if __name__ == "__main__":
    main()
