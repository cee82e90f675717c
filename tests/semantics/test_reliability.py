"""Threads, long runs and changing shapes."""

import concurrent.futures
import gc
import io
import itertools
import random
import sys
import threading
import types
import weakref

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, count_warnings, gradients, unfused


def mlp():
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))


@pytest.mark.parametrize("jit", [unfused, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_eight_threads_in_different_modes_from_the_first_call(jit):
    model, x = mlp(), torch.randn(4, 8)
    compiled, start = jit(model), threading.Barrier(8)

    def step(fn, dtype, grad):
        with torch.autocast("cpu", dtype, enabled=dtype is not None), torch.set_grad_enabled(grad):
            y = fn(x)
        return y, y.requires_grad, torch.autograd.grad(y.sum(), model[1].weight) if grad else None

    def work(dtype, grad):
        start.wait()
        for _ in range(30):
            assert_same(step(compiled, dtype, grad), expected[dtype, grad], ROUNDED)

    settings = list(itertools.product([torch.bfloat16, torch.float16, None, torch.bfloat16], [True, False]))
    # Eager's own cache is shared by all threads and mixes up their dtypes, so it answers beforehand.
    expected = {setting: step(model, *setting) for setting in settings}
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(work, *setting) for setting in settings]:
            future.result()
    assert thunder.cache_misses(compiled) == 6


@pytest.mark.slow
def test_a_hundred_thousand_calls_grow_no_memory():
    compiled, x = unfused(nn.Linear(4, 4)), torch.randn(2, 4)

    def blocks_after(calls):
        for index in range(calls):
            with torch.autocast("cpu"):
                y = compiled(x)
            if index % 10 == 0:
                y.sum().backward()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4096 of the names that torch's C++ makes for its attribute look-ups
        return sys.getallocatedblocks()

    warm = blocks_after(1000)
    assert blocks_after(100_000) - warm < 50


def test_a_compilation_keeps_no_argument_and_no_model_alive():
    model, x = mlp(), torch.randn(4, 8)
    compiled = unfused(model)
    with torch.autocast("cpu"):
        compiled(x).sum().backward()
    batch, weight = weakref.ref(x), weakref.ref(model[1].weight)
    del x
    gc.collect()
    assert batch() is None
    del model, compiled
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("jit", [unfused, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_two_hundred_random_lengths(jit):
    made = []

    def scenario(jit):
        model, lengths, seen = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), random.Random(0), []
        made.append(jit(model))
        for _ in range(200):
            with torch.autocast("cpu"):
                y = made[-1](torch.randn(2, lengths.randint(1, 40), 8))
            seen += [y, gradients(y, model.linear1.weight)]
        return seen

    assert_like_eager(scenario, jit, ROUNDED)
    assert thunder.cache_misses(made[-1]) <= 4 and thunder.cache_hits(made[-1]) >= 196


def test_branches_on_symbolic_sizes_are_guarded():
    def by_length(x):
        length = len(x)
        head = x[: min(length, 6)] if length % 2 else x.view(-1, 2).sum(1)
        return head * (length + 1) ** -0.5, length // 3, [x[i] for i in range(length)][-1] if length > 20 else None

    def scenario(jit):
        fn = jit(by_length)
        return [fn(torch.randn(length)) for length in (4, 6, 5, 9, 8, 0, 1, 22, 24, 3)]

    assert_like_eager(scenario)


@pytest.mark.parametrize("options", [{"cache": "constant values"}, {}])
def test_past_the_limit_new_shapes_run_eagerly_with_one_warning(options):
    fn = unfused(lambda x: sum(x.unbind()), max_compilations=3, **options)
    with pytest.warns(thunder_amp.CompilationLimitWarning, match="the (shape|sizes) of x|sizes no longer") as caught:
        for length in (*range(2, 9), 2):
            assert fn(torch.ones(length)) == length
    assert count_warnings(caught, "runs eagerly") == 1
    assert (thunder.cache_misses(fn), thunder.cache_hits(fn)) == (3, 1)


@pytest.mark.parametrize("kind", ["missing", "write only", "closed"])
def test_compiling_needs_no_working_stderr(kind, monkeypatch):
    closed = io.StringIO()
    closed.close()
    streams = {"missing": None, "write only": types.SimpleNamespace(write=len, flush=lambda: None), "closed": closed}
    monkeypatch.setattr(sys, "stderr", streams[kind])
    assert unfused(lambda x: x + 1)(torch.ones(1)).item() == 2
