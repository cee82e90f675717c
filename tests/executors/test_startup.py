"""Kernels are built together, kept for later processes, and with `background=True` never waited for."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.backends import GraphBackend, partitioned
from tests.helpers import ROUNDED, assert_same, count_warnings, gradients
from thunder_amp._fusion import builds, store, worker
from thunder_amp._torch import inductor
from thunder_amp.executors.inductor import Inductor, _files

pytestmark = pytest.mark.filterwarnings("error:.*unfused.*")


def fresh_number():
    """A region that holds it is in no cache. In float32 it is always the same, and so are the results."""
    return 1.5 + random.SystemRandom().uniform(0, 1e-8)


def two_regions():
    scale = fresh_number()
    return lambda x, w: (((x * scale).sin() @ w).cos() * scale).float()


def fates(compiled):
    return {cast.how for cast in thunder_amp.explain(compiled).casts}


def repeat_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_compiling(compiled):
    return any("still compiling" in region.cause for region in thunder_amp.explain(compiled).unfused)


@pytest.mark.parametrize("outputs", [1, 2])
def test_all_regions_of_a_forward_and_then_of_its_backward_start_before_any_is_waited_for(outputs, monkeypatch):
    events, submit, wait = [], _files._queue.submit, builds.Build.wait
    monkeypatch.setattr(_files._queue, "submit", lambda *args: events.append("start") or submit(*args))
    monkeypatch.setattr(builds.Build, "wait", lambda build: events.append("wait") or wait(build))
    first, second, x = fresh_number(), fresh_number(), torch.randn(8, 8, requires_grad=True)

    def fn(x):  # the backward is cut where the second output leaves
        hidden = (x * first).sin() @ x.detach()
        return ((hidden * second).cos(), hidden)[:outputs]

    y = thunder_amp.jit(fn)(x)[0]
    assert events[:3] == ["start", "start", "wait"] and events.count("start") == 2
    events.clear()
    got = gradients(y, x)
    assert events[:3] == ["start", "start", "wait"] and events.count("start") == 2
    assert_same(got, gradients(fn(x)[0], x))


def test_kernels_share_a_file_and_a_faulty_one_fails_alone():
    def source(value):
        text = f'#include <cstdint>\nextern "C" void kernel(float* out) {{ out[0] = {value}; }}'
        return _files._Source(["float*"], text, store.Slot(text), builds.Future())

    def result(source):
        inductor.load_kernel(*source.built.result())(out := torch.zeros(1))
        return out.item()

    together, mixed = [source(1), source(2)], [source("nonsense"), source(3)]
    _files._build(together), _files._build(mixed)
    assert together[0].built.result()[0] == together[1].built.result()[0]
    assert [result(x) for x in (*together, mixed[1])] == [1, 2, 3]
    assert "nonsense" in str(mixed[0].built.exception())


def test_sources_are_gathered_while_more_are_coming(monkeypatch):
    files, queue = [], _files._Queue()
    monkeypatch.setattr(store.Slot, "write", lambda *_: None)
    monkeypatch.setattr(inductor, "compile_threads", lambda: 1)
    monkeypatch.setattr(inductor, "build_kernels", lambda some: files.append(len(some)) or [("", "")] * len(some))
    with builds.starting():
        queue.submit([], "first").result()
        built = [queue.submit([], str(index)) for index in range(_files._WORTH_A_FILE + 2)]
        built[0].result()
        builds.Build(built[-1], str).wait()
    assert files == [1, _files._WORTH_A_FILE, 2]


SECOND_PROCESS = """
import sys, torch, thunder_amp
fn, x = lambda x: torch.dropout((x * 0.31).sin().bfloat16(), 0.5, True), torch.randn(1 << 14)
compiled = thunder_amp.jit(fn, dynamic=True)
for x in (x, torch.randn(1 << 15)):
    got, want = (torch.manual_seed(0) and f(x) for f in (compiled, fn))
    torch.testing.assert_close(got, want)
assert "fused" in thunder_amp.explain(compiled).totals["casts"]["forward"]
print("torch._inductor.lowering" in sys.modules)
"""


@pytest.mark.slow
def test_a_second_process_loads_its_kernels_without_inductor():
    command = [sys.executable, "-c", SECOND_PROCESS]
    for _ in range(2):
        if (said := subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout) == "False\n":
            break
    assert said == "False\n"


@pytest.mark.parametrize("damage", ["gone", "garbled"])
def test_a_damaged_store_is_a_miss(damage, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_folder", lambda: tmp_path)
    monkeypatch.setattr("thunder_amp._fusion.variants._variants", lambda *key, known={}: known.setdefault(run, []))
    fn, x, compiled, stock = lambda x: x.sin() * 0.77, torch.randn(5), [], Inductor.compile
    monkeypatch.setattr(Inductor, "compile", lambda *args: compiled.append(run) or stock(*args))
    for run in ("first", "second", "after the damage"):
        for path in tmp_path.iterdir() if run == "after the damage" else ():
            path.write_bytes(path.read_bytes().replace(b".so", b".no") if damage == "gone" else b"?")
        assert_same(thunder_amp.jit(fn)(x), fn(x))
    assert compiled == ["first", "after the damage"]


def test_explain_calls_no_region_fused_that_ran_unfused(monkeypatch):
    def fail(*args):
        raise RuntimeError("no such luck")

    scale, linear = fresh_number(), nn.Linear(8, 8).bfloat16()

    def fn(x):
        for _ in range(3):
            x = linear((x.float() * scale).bfloat16())
        return x

    monkeypatch.setattr(GraphBackend, "compile", fail)
    compiled = partitioned(fn)
    with torch.no_grad(), pytest.warns(UserWarning, match="no such luck") as caught:
        compiled(torch.randn(64, 8).bfloat16())
    report = thunder_amp.explain(compiled)
    assert count_warnings(caught, "unfused") == 1 and fates(compiled) == {"alone"}
    assert [region.region for region in report.unfused] == ["Graph0", "Graph1", "Graph2"]
    assert "Ran unfused" in str(report) and "no such luck" in str(report)


def test_explain_follows_the_last_call():
    compiled = partitioned(lambda x, n: (x * n).bfloat16(), dynamic=True)
    for n, fate in ((3, "fused"), (1, "alone"), (3, "fused"), (1, "alone")):
        compiled(torch.ones(4), n)
        assert fates(compiled) == {fate}


@pytest.mark.parametrize("stance", ["eager_on_recompile", "fail_on_recompile"])
def test_no_kernel_is_compiled_under_a_stance_that_forbids_it(stance):
    scale, x = fresh_number(), torch.randn(8, requires_grad=True)

    def fn(x):
        return (x * scale).sin().cos()

    def causes():
        assert_same(gradients(compiled(x), x), gradients(fn(x), x))
        return [(region.phase, "set_stance" in region.cause) for region in thunder_amp.explain(compiled).unfused]

    (compiled := partitioned(fn))(x)
    with torch.compiler.set_stance(stance):
        assert causes() == [("backward", True)]
    assert causes() == []


@pytest.mark.slow
def test_in_the_background_calls_run_unfused_and_then_switch_over(monkeypatch):
    for name in ("compile_graph", "build_kernels", "build_library", "vector_probe"):  # none of it in this process
        monkeypatch.setattr(inductor, name, None)
    jobs, submit = [], worker._client.submit
    monkeypatch.setattr(worker._client, "submit", lambda *job: jobs.append(job))  # so that none is done too soon
    fn, w = two_regions(), torch.randn(16, 16, requires_grad=True)
    compiled, state = thunder_amp.jit(fn, background=True, dynamic=True), torch.get_rng_state()
    with torch.autocast("cpu"):
        for rows in (5, 9):
            x = torch.arange(rows * 16.0).view(rows, 16).cos()
            assert torch.equal(y := compiled(x, w), fn(x, w))
            assert_same(gradients(y, w), gradients(fn(x, w), w), 0)
            assert "fused" not in fates(compiled)
            assert {region.phase for region in thunder_amp.explain(compiled).unfused} == {"forward", "backward"}

        monkeypatch.setattr(worker._client, "submit", submit)
        for job in jobs:
            submit(*job)

        def step():
            return gradients(compiled(x, w), w)

        repeat_until(lambda: step() and not is_compiling(compiled))
        assert_same((compiled(x, w), step()), (y := fn(x, w), gradients(y, w)), ROUNDED)
    assert "fused" in fates(compiled) and thunder.cache_misses(compiled) == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_a_failure_in_the_background_gives_one_warning(monkeypatch):
    monkeypatch.setattr(worker, "_client", worker._Client())
    monkeypatch.setattr(worker, "_MAIN", "raise SystemExit('out of luck')")
    fn, x = two_regions(), torch.randn(4, 4)
    compiled = thunder_amp.jit(fn, background=True)
    with pytest.warns(UserWarning, match="runs unfused.*status 1. out of luck") as caught:
        repeat_until(lambda: compiled(x, x) is not None and not is_compiling(compiled))
        assert torch.equal(compiled(x, x), fn(x, x))
    assert count_warnings(caught, "unfused") == 1 and len(thunder_amp.explain(compiled).unfused) == 2


def test_what_was_compiling_at_a_fork_is_started_again(monkeypatch):
    jobs = []
    monkeypatch.setattr("thunder_amp._fusion.variants.in_worker", lambda *job: jobs.append(job) or builds.Future())
    compiled, x = thunder_amp.jit(two_regions(), background=True), torch.randn(4, 4)
    compiled(x, x), compiled(x, x)
    assert len(jobs) == 2
    if not (child := os.fork()):
        try:
            compiled(x, x)
        finally:
            os._exit(len(jobs))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4


LEAVING = """
import pathlib, sys, time, torch, thunder_amp
compiled = thunder_amp.jit(lambda x: x.sin() * 2, background=True)
while not pathlib.Path(sys.argv[1]).exists():
    compiled(torch.ones(3))
    time.sleep(0.1)
"""
ENDLESS_COMPILER = """#!/bin/sh
case "$1" in --version|-v) exec g++ "$@";; esac
echo $$ > {0}.new && mv {0}.new {0}
exec sleep 1000
"""


@pytest.mark.slow
def test_a_process_exits_while_its_kernels_compile_and_takes_the_compiler_with_it(tmp_path):
    compiler, started = tmp_path / "g++", tmp_path / "started"
    compiler.write_text(ENDLESS_COMPILER.format(started))
    compiler.chmod(0o755)
    environment = {**os.environ, "CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", LEAVING, started]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "thunder_amp" not in done.stderr, done.stderr
    command_line = Path("/proc", started.read_text().strip(), "cmdline")
    repeat_until(lambda: not command_line.exists() or not command_line.read_bytes())
