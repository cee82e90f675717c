"""Threads, locks, and the settings of the process and its libraries."""

import decimal
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_like_eager, assert_same, may_fall_back, unfused
from thunder_amp import FallbackWarning

X = torch.arange(1.0, 4.0)


def test_decimals_follow_their_context():
    one = decimal.Decimal(1)

    def sets_precision():
        decimal.getcontext().prec += 1
        with decimal.localcontext() as own:
            own.prec = 2
            rough = one / 7
        return rough, one / 7

    def scenario(jit):
        for fn in map(jit, (lambda: one / 3, lambda: decimal.Decimal(2).sqrt(), sets_precision)):
            for precision in (3, 3, 5):
                with decimal.localcontext(decimal.Context(precision)) as context:
                    yield str(fn()), context.prec

    assert_like_eager(lambda jit: list(scenario(jit)))


def test_numpy_follows_its_settings():
    fn = unfused(lambda: str(np.ones(1) / 3))
    with np.printoptions(precision=2):
        rough = fn()
    assert (rough, fn()) == ("[0.33]", "[0.33333333]")


def test_empty_is_filled_where_the_function_asks_for_determinism():
    def fn(x):
        torch.use_deterministic_algorithms(True)
        try:
            return torch.empty(5), torch.empty_like(x), x.new_empty(2, dtype=torch.int32)
        finally:
            torch.use_deterministic_algorithms(False)

    assert_like_eager(lambda jit: jit(fn)(X))


def test_questions_about_the_process_are_asked_again():
    def scenario(jit):
        fn, seen = jit(lambda x: (x + torch.initial_seed(), torch.is_anomaly_enabled(), sys.getrecursionlimit())), []
        for seed, anomaly in ((1, False), (2, False), (2, True)):
            torch.manual_seed(seed)
            with torch.autograd.set_detect_anomaly(anomaly):
                seen.append(fn(X))
        return seen

    assert_like_eager(scenario)


def test_the_running_thread_is_traced():
    fn, seen = (
        unfused(lambda: (threading.current_thread().name, threading.current_thread() is threading.main_thread())),
        [],
    )
    thread = threading.Thread(target=lambda: seen.append(fn()), name="other")
    seen.append(fn())
    thread.start()
    thread.join()
    assert [*seen, fn()] == [("MainThread", True), ("other", False), ("MainThread", True)]


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition])
def test_a_lock_is_traced(make):
    lock = make()

    def fn(x):
        with lock:
            return x * 2

    assert_same(unfused(fn)(X), X * 2)
    with pytest.raises(RuntimeError):
        lock.release()


def test_a_failed_trace_gives_its_lock_back():
    lock, fn = threading.RLock(), unfused(lambda x: (lock.acquire(), bool(x.any()), lock.release()))
    with pytest.warns(FallbackWarning):
        fn(X)
    with pytest.raises(RuntimeError):
        lock.release()


def test_a_lock_that_stays_taken_is_taken_in_each_call():
    lock = threading.Lock()
    fn = unfused(lambda: lock.acquire())
    with pytest.warns(FallbackWarning, match="holds a lock"):
        for _ in range(2):
            fn()
            lock.release()


@may_fall_back
def test_state_that_the_function_sets_and_restores():
    def with_doubles(x):
        torch.set_default_dtype(torch.float64)
        try:
            return torch.ones(3) / 3, torch.arange(3) / 3
        finally:
            torch.set_default_dtype(torch.float32)

    def with_own_seed(x):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return F.dropout(x.repeat(8)), torch.initial_seed()

    def scenario(jit):
        return [[fn(X), fn(X), torch.rand(2)] for fn in map(jit, (with_doubles, with_own_seed))]

    assert_like_eager(scenario)


def test_set_grad_enabled_is_traced():
    def fn(x):
        with torch.set_grad_enabled(False):
            frozen = x * 2
        return frozen.requires_grad, torch.set_grad_enabled(True)(torch.sin)(x).requires_grad

    assert_like_eager(lambda jit: jit(fn)(X.clone().requires_grad_()))
