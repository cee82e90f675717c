"""Everything that needs a GPU, in one command: the CUDA tests, then a training step and a decode step.

    python -m benchmarks.gpu [--output gpu-results.json]

It needs no network and stops within eight minutes. Under the stand-in (docs/cuda.md) it times only the host.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.gpu_steps import CONTENDERS, SIZES
from tests.cuda import standin
from thunder_amp.executors.nvfuser import NvFuser

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS, TEST_SECONDS = 460, 200
COLUMNS = ("ms", "speedup", "host_ms", "host_vs_eager", "kernels", "gemms", "peak_mib", "error_vs_eager")


def run_python(arguments: list[str], seconds: float) -> str:
    """How it ended. The stand-in's run has no limit: it is a test, and must not depend on the machine's speed."""
    try:
        limit = None if standin.is_active() else max(seconds, 1)
        code = subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    return "passed" if code == 0 else f"exit status {code}"


def benchmark(contender: str, seconds: float) -> dict[str, Any]:
    # A process each: stock Thunder's autocast outlives its region, and peak memory must be one contender's.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures.json")
        ending = run_python(["-m", "benchmarks.gpu_steps", contender, str(file)], seconds)
        figures = json.loads(file.read_text()) if file.exists() else {}
    return {workload: figures.get(workload, {"failed": ending}) for workload in ("train", "decode")}


def show(results: dict[str, Any]) -> None:
    console = Console()
    for workload in ("train", "decode"):
        rows = {name: figures[workload] for name, figures in results["contenders"].items()}
        columns = [column for column in COLUMNS if any(column in row for row in rows.values())]
        table = Table("", *columns, title=f"{workload}: {results['device']}")
        for name, row in rows.items():
            table.add_row(name, *(f"{row[column]:.4g}" if column in row else "-" for column in columns))
        console.print(table)
        for name, row in rows.items():
            if "failed" in row:
                console.print(f"{name} failed: {row['failed']}", markup=False)
    console.print(f"tests: {results['tests']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this without one: python -m tests.cuda.standin -m benchmarks.gpu")

    deadline = time.monotonic() + TOTAL_SECONDS
    packages = {d.name: d.version for d in importlib.metadata.distributions() if d.name}
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "versions": {k: v for k, v in packages.items() if k.startswith(("torch", "triton", "nvfuser", "lightning"))},
        "sizes": dataclasses.asdict(SIZES),
        "tests": "skipped" if options.skip_tests else run_python(["-m", "pytest", "-q", "tests/cuda"], TEST_SECONDS),
        "contenders": {},
    }
    names = [name for name in CONTENDERS if "nvfuser" not in name or NvFuser().unavailable("cuda") is None]
    for done, name in enumerate(names):
        print(f"Measuring {name}", flush=True)
        # Each may take twice its share of what is left: the compilers need it, and eager leaves most of its own.
        left = deadline - time.monotonic()
        figures = results["contenders"][name] = benchmark(name, min(left, 2 * left / (len(names) - done)))
        for workload, row in figures.items():
            eager = results["contenders"]["eager"][workload]
            if "ms" in row and "ms" in eager:
                row["speedup"] = eager["ms"] / row["ms"]
            if "host_ms" in row and "host_ms" in eager:
                row["host_vs_eager"] = row["host_ms"] / eager["host_ms"]
        options.output.write_text(json.dumps(results, indent=2) + "\n")

    show(results)
    print(f"Wrote {options.output}")
    ours = [row for name in names if "thunder_amp" in name for row in results["contenders"][name].values()]
    return int(results["tests"] not in ("passed", "skipped") or any("failed" in row for row in ours))


if __name__ == "__main__":
    sys.exit(main())
