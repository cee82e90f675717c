"""What a function does to the world outside happens once in each call."""

import collections
import contextlib
import hashlib
import io
import json
import logging
import operator
import queue
import random
import threading
import warnings

import numpy as np
import pytest
import torch

from tests.helpers import assert_like_eager, count_warnings, may_fall_back, unfused
from thunder_amp import FallbackWarning

X = torch.arange(1.0, 4.0)


def test_a_method_of_a_list_that_native_code_calls():
    def scenario(jit):
        kept = []
        call = getattr(operator, "call", lambda fn, x: fn(x))
        fn = jit(lambda x: (call(kept.append, x + 1), np.frompyfunc(kept.append, 1, 1)(2)))
        return fn(X), fn(X), kept

    assert_like_eager(scenario)


@may_fall_back
def test_effects_of_native_code_happen_once_in_each_call(tmp_path):
    def scenario(jit):
        stream, items, event, digest = io.StringIO(), queue.Queue(), threading.Event(), hashlib.sha256()
        effects = (
            lambda x: stream.write("a"),
            lambda x: items.put(x + 1),
            lambda x: event.set(),
            lambda x: digest.update(b"a"),
            lambda x: torch.save(x * 2, tmp_path / "saved"),
            lambda x: json.dump(1, stream),
        )
        for fn in map(jit, effects):
            for x in (X, X + 1):
                event.clear()
                fn(x)
                yield stream.getvalue(), list(items.queue), event.is_set(), digest.hexdigest()
        yield torch.load(tmp_path / "saved")

    assert_like_eager(lambda jit: list(scenario(jit)))


@may_fall_back
@pytest.mark.parametrize("falls_back", [False, True])
def test_logging_and_warnings_happen_once_in_each_call(falls_back, caplog):
    logger = logging.getLogger(__name__)

    def fn(x):
        logger.info("x is %s", x * 2)
        logger.debug("hidden")
        warnings.warn("careful", stacklevel=1)
        return x.tolist() if falls_back and x.any() else x

    def scenario(jit):
        compiled = jit(fn)
        caplog.clear()
        with caplog.at_level(logging.INFO, __name__), pytest.warns(UserWarning) as caught:
            compiled(X), compiled(X + 1)
        assert count_warnings(caught, "runs eagerly") == (falls_back and jit is unfused)
        records = [(x.getMessage(), x.lineno, x.funcName) for x in caplog.records if x.name == __name__]
        return records, [(x.filename, x.lineno) for x in caught if str(x.message) == "careful"]

    assert_like_eager(scenario)


@may_fall_back
@pytest.mark.parametrize("take", [lambda items: items.send(None), lambda items: np.fromiter(items, int, 1).item()])
def test_native_code_takes_new_items_from_an_iterator(take):
    fn, items = unfused(take), (n for n in range(9))
    assert [fn(items) for _ in range(3)] == [0, 1, 2]


def test_a_warnings_filter_is_set_by_each_call():
    fn = unfused(lambda: (warnings.filterwarnings("ignore", "careful"), warnings.warn("careful", stacklevel=1)))
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("error", FallbackWarning)
            fn()
            warnings.warn("careful, outside", stacklevel=1)
        assert count_warnings(caught, "careful") == 0


def test_a_counter_from_outside_counts_once_in_each_call():
    counts = collections.Counter()
    fn = unfused(lambda: counts.update("aab"))
    assert [fn() or dict(counts) for _ in range(3)] == [{"a": 2 * n, "b": n} for n in (1, 2, 3)]


def test_a_list_that_c_code_writes_into():
    def scenario(jit):
        items = list(range(9))
        fn = jit(lambda: np.random.default_rng(1).shuffle(items))
        return [fn() or list(items) for _ in range(3)]

    with pytest.warns(FallbackWarning, match="writes into items"):
        assert_like_eager(scenario)


def test_each_call_returns_generators_of_its_own():
    def make():
        generators = torch.Generator().manual_seed(1), random.Random(1), np.random.default_rng(1)
        return torch.rand(1, generator=generators[0]), *generators

    def scenario(jit):
        fn = jit(make)
        return [(x, torch.rand(2, generator=a), b.random(), c.random()) for x, a, b, c in (fn(), fn(), fn())]

    assert_like_eager(scenario)


def test_printing_follows_the_functions_own_redirection(capsys):
    def fn(stream):
        with contextlib.redirect_stdout(stream):
            print("inside")
        print("outside")

    compiled, stream = unfused(fn), io.StringIO()
    compiled(stream), compiled(stream)
    assert (stream.getvalue(), capsys.readouterr().out) == ("inside\n" * 2, "outside\n" * 2)


def test_printing_sees_a_value_that_is_overwritten_later(capsys):
    def fn(x, state):
        state["stage"] = x + 1
        print(state)
        state["stage"] = "done"

    def scenario(jit):
        jit(fn)(X, state := {})
        return state, capsys.readouterr().out

    assert_like_eager(scenario)


def test_a_custom_op_runs_for_its_effect_whatever_its_name():
    calls = []

    @torch.library.custom_op("thunder_amp_tests::log_attention", mutates_args=())
    def log_attention(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.sum().item())
        return x.clone()

    log_attention.register_fake(lambda x: torch.empty_like(x))
    fn = unfused(lambda x: (log_attention(x), x + 1)[1])
    fn(torch.ones(2)), fn(torch.zeros(2))
    assert calls == [2, 0]
