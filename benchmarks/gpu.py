"""Everything that needs a GPU, in one command: the CUDA tests, then a block's and a whole GPT-2's steps.

    python -m benchmarks.gpu [--output gpu-results.json]

It needs no network and stops within eight minutes. Under the stand-in (docs/cuda.md) it times only the host.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

from benchmarks.gpu_steps import CONTENDERS, OURS, SIZES, WORKLOADS
from benchmarks.gpu_worker import FLOOR, Failed, Worker
from tests.cuda import standin
from thunder_amp.executors.nvfuser import NvFuser

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS, TEST_SECONDS = 450, 150
RESERVED_SECONDS, TIMING_SECONDS = 25, 15  # for each later workload; for the rounds of this one
ROUNDS = 25 if standin.is_active() else 7
BYTES_FOR_ONE = 15 << 30  # GPT-2's training step in eager, with room to spare
LARGEST_ERROR = 0.1  # far above bfloat16's roundings: a result that is further from eager's is wrong
COLUMNS = ("ms", "speedup", "host_ms", "host_vs_eager", "kernels", "gemms", "peak_mib", "error_vs_eager", "start_s")

Rows = dict[str, dict[str, Any]]  # by contender


def after(seconds: float) -> float | None:
    """A deadline. The stand-in's run has none: it is a test, and must not depend on the machine's speed."""
    return None if standin.is_active() else time.monotonic() + seconds


def run_tests() -> str:
    tests = subprocess.Popen([sys.executable, "-m", "pytest", "-q", "tests/cuda"], cwd=ROOT)
    try:
        code = tests.wait(None if standin.is_active() else TEST_SECONDS)
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # so that pytest reports what has failed so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(10)
        tests.kill()
        return f"stopped after {TEST_SECONDS} s"
    return "passed" if code == 0 else f"exit status {code}"


def measure(workload: str, workers: dict[str, Worker], seconds: float) -> Rows:
    """The contenders compile side by side, which is what takes the time. Then they take turns, alone on the GPU."""
    rows: Rows = {name: {} for name in workers}

    def ask(name: str, deadline: float | None, *request: Any) -> Any:
        if "failed" not in rows[name]:
            try:
                return workers[name].call(deadline, *request)
            except Failed as failure:
                rows[name]["failed"] = str(failure)
        return None

    def prepare(name: str) -> None:
        rows[name].update(ask(name, ready_by, "prepare", workload) or {})

    ready_by, done_by = after(seconds - TIMING_SECONDS), after(seconds)
    room = torch.cuda.get_device_properties().total_memory // BYTES_FOR_ONE
    with ThreadPoolExecutor(max(min(len(os.sched_getaffinity(0)) // 2, room), 1)) as threads:
        list(threads.map(prepare, workers))

    times: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(ROUNDS):
        for name in workers:
            if (milliseconds := ask(name, done_by, "milliseconds")) is not None:
                times[name].append(milliseconds)
            if room < len(workers):
                ask(name, done_by, "rest")
    for name, row in rows.items():
        if (peak := ask(name, done_by, "peak_mib")) is not None:
            row["peak_mib"] = peak
        if (counted := ask(name, done_by, "launches")) is not None:
            row["kernels"], row["gemms"] = counted.others, counted.gemms
        ask(name, done_by, "forget")
    compare(rows, times)
    return rows


def compare(rows: Rows, times: dict[str, list[float]]) -> None:
    """Add the figures beside eager's. A ratio is the median of the rounds' ratios."""
    expected = rows["eager"].get("first")
    for name, row in rows.items():
        first = row.pop("first", None)
        if times[name]:
            row["host_ms" if standin.is_active() else "ms"] = statistics.median(times[name])
        if ratios := [ours / eager for ours, eager in zip(times[name], times["eager"], strict=False)]:
            ratio = statistics.median(ratios)
            row.update({"host_vs_eager": ratio} if standin.is_active() else {"speedup": 1 / ratio})
        if first is not None and expected is not None and not standin.is_active():
            row["error_vs_eager"] = error = float(numpy.linalg.norm(first - expected) / numpy.linalg.norm(expected))
            if not error <= LARGEST_ERROR:
                row.setdefault("failed", "its result is not eager's")


def show(workload: str, rows: Rows) -> None:
    columns = [column for column in COLUMNS if any(column in row for row in rows.values())]
    print(f"\n{workload:20}", *(f"{column:>8}" for column in columns))
    for name, row in rows.items():
        cells = (f"{row[column]:.4g}" if column in row else "-" for column in columns)
        print(f"{name:20}", *(cell.rjust(max(len(column), 8)) for cell, column in zip(cells, columns, strict=True)))
    for name, row in rows.items():
        for problem in filter(None, [row.get("failed"), *row.get("unfused", ())]):
            print(f"{name} failed: {problem}")
    sys.stdout.flush()


def contenders_for(workload: str, asked: list[str] | None) -> list[str]:
    names = [name for name in CONTENDERS if name != "nvfuser" or NvFuser().unavailable("cuda") is None]
    if asked:
        names = [name for name in names if name in ("eager", *asked)]
    elif standin.is_active() and not workload.startswith("block"):  # CI has no minutes for the others' compilers
        names = [name for name in names if name in ("eager", *OURS)]
    return [*names, FLOOR] if standin.is_active() and workload in ("block-decode", "gpt2-generate") else names


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="beside eager; ours go by their executor")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this without one: python -m tests.cuda.standin -m benchmarks.gpu")

    end = time.monotonic() + TOTAL_SECONDS
    options.output.parent.mkdir(parents=True, exist_ok=True)
    packages = {d.name: d.version for d in importlib.metadata.distributions() if d.name}
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "versions": {k: v for k, v in packages.items() if k.startswith(("torch", "triton", "nvfuser", "lightning"))},
        "sizes": dataclasses.asdict(SIZES),
        "tests": "skipped" if options.skip_tests else run_tests(),
        "workloads": {},
    }
    print(f"Measuring on: {results['device']}", flush=True)
    workers = {name: Worker(name) for name in (*CONTENDERS, FLOOR)}
    with contextlib.ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.stop)
        for done, workload in enumerate(options.workloads, 1):
            # One contender that hangs must not take the later workloads' time.
            left, later = end - time.monotonic(), len(options.workloads) - done
            seconds = min(left - RESERVED_SECONDS * later, 2 * left / (later + 1)) if later else left
            chosen = {name: workers[name] for name in contenders_for(workload, options.contenders)}
            rows = results["workloads"][workload] = measure(workload, chosen, seconds)
            options.output.write_text(json.dumps(results, indent=2) + "\n")
            show(workload, rows)

    print(f"\ntests: {results['tests']}\nWrote {options.output}")
    needed = [row for rows in results["workloads"].values() for name, row in rows.items() if name in ("eager", *OURS)]
    return int(results["tests"] not in ("passed", "skipped") or any("failed" in x or "unfused" in x for x in needed))


if __name__ == "__main__":
    sys.exit(main())
