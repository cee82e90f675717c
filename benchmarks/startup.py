"""How long one waits for compilations, beside torch.compile. Every row comes from fresh processes.

    python benchmarks/startup.py [first] [serving] [layers] [--workload NAME] [--cpu-time]

first: the first step of a workload, with an empty kernel cache and then in a second process with the cache that this
    left. The clock starts before the compiler is imported, when the model is loaded.
serving: distilgpt2 generates for a series of requests of mixed sizes, after a warm-up with an empty cache.
layers: the first step of a narrow GPT-2 of 6 and of 60 layers. It runs only when it is named.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from workloads import WORKLOADS, NextToken, Workload, distilgpt2

THEIRS, OURS, BACKGROUND = "torch.compile", "thunder_amp.jit", "thunder_amp.jit, background=True"
# Each request is a number of prompts and their length. Sizes of 1 take traces of their own, in both compilers.
WARM_UP = [(2, 9), (3, 14), (1, 11)]
SERIES = [(1, 5), (1, 48), (4, 7), (2, 31), (1, 120), (3, 3), (1, 17), (5, 20), (2, 64), (1, 2), (1, 33), (4, 12)]
NEW_TOKENS = 8

Clock = Callable[[], float]


def cpu_time() -> float:
    """Of this process and of the compilers that it has waited for."""
    return sum(os.times()[:4])


def seconds_for(clock: Clock, fn: Callable[..., Any], *args: Any) -> float:
    start = clock()
    fn(*args)
    return clock() - start


def compiled(contender: str, model: torch.nn.Module, **options: Any) -> Any:
    if contender == "eager":
        return model
    if contender == THEIRS:
        model.forward = torch.compile(model.forward, **options)  # so that `generate` calls it too
        return model
    import thunder_amp

    return thunder_amp.jit(model, background=contender == BACKGROUND, **options)


def narrow_gpt2(layers: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=layers, n_embd=64, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
    return Workload("", lambda: (NextToken(GPT2LMHeadModel(config)), {"tokens": torch.randint(100, (1, 6))}), True)


def first_step(clock: Clock, contender: str, name: str) -> float:
    workload = narrow_gpt2(int(name)) if name.isdigit() else WORKLOADS[name]
    step = workload.prepare()

    def compile_and_run() -> None:
        model = compiled(contender, step.model)
        replace(step, compiled=model.generate if workload.generates else model)()

    return seconds_for(clock, compile_and_run)


def serve(clock: Clock, contender: str) -> list[float]:
    """The time of the whole warm-up, and then that of each request."""
    model = compiled(contender, distilgpt2().eval(), dynamic=True)

    def request(size: tuple[int, int]) -> float:
        prompts = torch.randint(50000, size)
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
        with torch.autocast("cpu", torch.bfloat16):
            return seconds_for(clock, lambda: model.generate(prompts, attention_mask=prompts.ge(0).long(), **options))

    torch.manual_seed(0)
    return [sum(map(request, WARM_UP)), *map(request, SERIES)]


class Processes:
    """They share a kernel cache, which is empty for the first."""

    def __init__(self) -> None:
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def run(self, *call: Any) -> Any:
        # Inductor keeps its precompiled headers under the temporary folder, whatever its cache folder is.
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": self._cache.name, "TMPDIR": self._cache.name}
        command = [sys.executable, *sys.argv, "--child", json.dumps(call)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])


def report_first(name: str) -> None:
    print(f"| {WORKLOADS[name].description} | Empty cache, s | Ratio | Second process, s | Ratio |")
    print("|---|--:|--:|--:|--:|")
    seconds = {}
    for contender in (THEIRS, OURS):
        processes = Processes()
        seconds[contender] = [processes.run("first_step", contender, name) for _ in range(2)]
        cells = (f"{x:.1f} | {x / theirs:.2f}" for x, theirs in zip(seconds[contender], seconds[THEIRS], strict=True))
        print(f"| `{contender}` | {' | '.join(cells)} |", flush=True)


def report_serving() -> None:
    print(f"| distilgpt2, {NEW_TOKENS} new tokens | Warm-up, s | Median request, s | Slowest request, s |")
    print("|---|--:|--:|--:|")
    for contender in ("eager", THEIRS, OURS, BACKGROUND):
        warm_up, *series = Processes().run("serve", contender)
        print(f"| `{contender}` | {warm_up:.1f} | {statistics.median(series):.2f} | {max(series):.2f} |", flush=True)


def report_layers() -> None:
    few, many = (Processes().run("first_step", OURS, layers) for layers in ("6", "60"))
    print(f"6 layers: {few:.0f} s; 60 layers: {many:.0f} s, {many / few:.1f} times that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["first", "serving"])
    parser.add_argument("--workload", choices=WORKLOADS, default="bert-train", help="for the part 'first'")
    parser.add_argument("--cpu-time", action="store_true", help="instead of the time that passes, on a busy machine")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    reports = {"first": lambda: report_first(arguments.workload), "serving": report_serving, "layers": report_layers}
    if unknown := set(arguments.parts) - set(reports):
        parser.error(f"no part {', '.join(sorted(unknown))}")
    if arguments.child:
        name, *args = arguments.child
        measure = {"first_step": first_step, "serve": serve}[name]
        print(json.dumps(measure(cpu_time if arguments.cpu_time else time.perf_counter, *args)))
        return
    for part in arguments.parts:
        reports[part]()
        print()


if __name__ == "__main__":
    main()
