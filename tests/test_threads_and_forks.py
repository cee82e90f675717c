"""What other threads and forked processes see of a compilation."""

import multiprocessing
import threading
import time
from types import SimpleNamespace

import pytest
import thunder
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.loop_body import InterpreterShim

import thunder_amp
from tests.helpers import assert_same, regions, unfused
from thunder_amp._compiling import compiling
from thunder_amp._fusion.body import Body


def test_a_process_that_is_forked_during_a_compilation_can_compile():
    started = threading.Event()

    def compile_slowly():
        with compiling("a long one"):
            started.set()
            time.sleep(0.3)

    other = threading.Thread(target=compile_slowly)
    other.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=unfused(torch.sin), args=(torch.ones(2),), daemon=True)
    child.start()
    child.join(60)
    other.join()
    assert child.exitcode == 0


def test_a_forked_process_has_compile_threads_of_its_own():
    def use_the_pool():
        assert AsyncCompile.pool().submit(int).result(30) == 0

    with torch._inductor.config.patch(compile_threads=2):
        use_the_pool()
        time.sleep(0.1)  # until its thread counts as idle
        child = multiprocessing.get_context("fork").Process(target=use_the_pool, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_torch_compile_runs_in_another_thread_while_a_region_is_recorded(monkeypatch):
    unrelated, x, results = torch.compile(torch.nn.ReLU(), backend="eager"), torch.ones(2), []
    unrelated(x)
    run = Body.apply

    def run_beside_another_thread(*args):
        other = threading.Thread(target=lambda: results.append(unrelated(x).tolist()))
        other.start()
        other.join()
        return run(*args)

    monkeypatch.setattr(Body, "apply", run_beside_another_thread)
    thunder_amp.jit(lambda x: x.sin() * 0.1234 + 1)(x)
    assert results == [[1, 1]]


def test_no_step_of_a_compilation_uses_the_tracer_of_fx(monkeypatch):
    """While that works, `torch.compile` raises in every thread."""
    monkeypatch.setattr(InterpreterShim, "_dummy_gm", staticmethod(InterpreterShim._dummy_gm.__wrapped__))
    monkeypatch.setattr(torch.fx.Tracer, "trace", lambda *_, **__: pytest.fail("FX traces"))
    with torch._inductor.config.patch(fx_graph_cache=False):
        fn = thunder_amp.jit(lambda x: x.sin() * 0.4321 + 1)
        assert_same(fn(torch.zeros(2)), torch.ones(2))
    assert regions(thunder.last_traces(fn)[-1])


def test_weights_are_cached_where_get_ident_names_no_thread(monkeypatch):
    """As after gevent has patched `threading`."""
    layer, x = unfused(torch.nn.Linear(4, 4, bias=False)), torch.ones(4)
    patched = SimpleNamespace(**{**vars(threading), "get_ident": lambda: 1})
    monkeypatch.setattr("thunder_amp._cache.threads.threading", patched)
    thunder_amp.clear_cache()
    for _ in range(2):
        with torch.autocast("cpu"):
            layer(x)
    assert (thunder_amp.cache_info().misses, thunder_amp.cache_info().hits) == (1, 1)
