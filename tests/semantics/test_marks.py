"""Tracing leaves nothing behind, and its cost follows what the function reads."""

import collections
import dataclasses
import gc
import signal
import threading
import weakref

import numpy as np
import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.helpers import assert_like_eager, assert_same, unfused
from thunder_amp import FallbackWarning

X = torch.arange(1.0, 4.0)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_dicts_keep_their_order(kind):
    def fn(batch):
        values = torch.cat(list(batch.values()))
        batch["z"] = batch.pop("y")
        return values

    def scenario(jit):
        batch = kind(y=X, a=X + 10, b=X + 20)
        return jit(fn)(batch), batch

    assert_like_eager(scenario)


def test_a_hook_that_removes_itself_keeps_its_turn():
    def scenario(jit):
        model = nn.Sequential(nn.ReLU())
        once = model[0].register_forward_hook(lambda module, args, out: once.remove() or out * 2)
        model[0].register_forward_hook(lambda module, args, out: out + 1)
        compiled = jit(model)
        return compiled(X), compiled(X)

    assert_like_eager(scenario)


@pytest.fixture
def while_tracing(monkeypatch):
    """Runs an action when tracing comes to `sin`."""
    from thunder_amp._capture.tensors import special

    def arrange(action):
        evaluate, actions = special.evaluate, [action]

        def evaluate_after_action(host, fn, *rest):
            if fn is torch.sin and actions:
                actions.pop()()
            return evaluate(host, fn, *rest)

        monkeypatch.setattr(special, "evaluate", evaluate_after_action)

    return arrange


def on_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("kind", [list, collections.deque])
def test_what_another_thread_appends_is_kept(while_tracing, kind, reads):
    log, seen = kind(["first"]), []
    while_tracing(lambda: on_another_thread(lambda: (seen.extend(log), log.append("other"))))

    def fn(x):
        log.append("mine")
        return list(log) if reads else None, torch.sin(x)

    unfused(fn)(X)
    assert list(log) == ["first", "other", "mine"]
    assert reads or seen == ["first"]


@pytest.fixture
def pythons_own_ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


@pytest.mark.usefixtures("pythons_own_ctrl_c")
def test_ctrl_c_ends_tracing_cleanly_even_if_the_function_catches_it(while_tracing):
    def fn(x, log):
        log["key"] = 1
        with torch.no_grad(), torch.autocast("cpu"):
            try:
                return torch.sin(x) + 1
            except BaseException:
                return x

    compiled, log, handler = unfused(fn), {}, signal.getsignal(signal.SIGINT)
    while_tracing(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        compiled(X, log)
    assert not log and torch.is_grad_enabled() and signal.getsignal(signal.SIGINT) is handler
    assert torch.equal(compiled(X, log), X.sin() + 1)


def test_the_handler_of_another_signal_runs_after_tracing(while_tracing):
    def time_out(*_):
        raise TimeoutError(torch.ones(()).item())

    outer = signal.signal(signal.SIGUSR1, time_out)
    try:
        while_tracing(lambda: signal.raise_signal(signal.SIGUSR1))
        with pytest.raises(TimeoutError, match="1.0"):
            unfused(lambda x: torch.sin(x))(X)
    finally:
        assert signal.signal(signal.SIGUSR1, outer) is time_out


def rotate(items):
    items.append(X * len(items))
    return len(items), items.popleft()


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        (dict.fromkeys, lambda items: next(iter(items))),
        (list, lambda items: next(x for x in items if x.ndim)),
        (list, lambda items: items.__setitem__(-2, X + 1)),
        (list, lambda items: items.pop()),
        (list, lambda items: (items.append(X), items.pop(1))),
        (collections.deque, rotate),
    ],
)
def test_a_use_of_a_few_items_guards_no_others(kind, use):
    def scenario(jit):
        fn, tensors = jit(use), [X + index for index in range(1000)]
        seen = []
        for items in (kind(tensors), kind(tensors[::-1]), kind(tensors[:3])):
            seen += [fn(items), list(items)[:3], list(items)[-3:]]
            if jit is unfused and len(items) > 100:
                assert len(str(thunder.last_prologue_traces(fn)[-1]).splitlines()) < 60
        return seen

    assert_like_eager(scenario)


def test_a_loop_over_a_long_container_sees_each_change():
    def total(items):
        result = 0
        for item in items:
            result += item
            if item == 0:
                items.append(-1)
        return result

    def scenario(jit):
        fn, changes = jit(total), ((0, 0), (1, 500), (90, 500), (0, 500), (slice(99, None), []), (slice(9, None), []))
        for place, value in changes:
            items = list(range(100))
            items[place] = value
            yield fn(items), items

    assert_like_eager(lambda jit: list(scenario(jit)))


def test_arguments_with_slots_that_become_one():
    @dataclasses.dataclass(slots=True)
    class State:
        scale: float

    def fn(x, a, b):
        a.scale = 5.0
        return x * b.scale

    def scenario(jit):
        compiled, one = jit(fn), State(1.0)
        return compiled(X, State(1.0), State(1.0)), compiled(X, one, one)

    assert_like_eager(scenario)


def test_a_property_that_is_added_over_an_attribute():
    def scenario(jit):
        config = type("Config", (), {})()
        config.scale = 2.0
        compiled = jit(lambda x: x * config.scale)
        before = compiled(X)
        type(config).scale = property(lambda self: 3.0)
        return before, compiled(X)

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    "make",
    [lambda: nn.LSTM(3, 3), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))],
    ids=["lstm", "norm"],
)
def test_a_compiled_module_is_freed(make):
    module = make()
    unfused(module)(X[None])
    weight = weakref.ref(next(module.parameters()))
    del module
    gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")
@pytest.mark.parametrize(
    "fn", [lambda x: x * getattr(x, "absent", 2), lambda x: x * 2 if x.any() else x, nn.Linear(3, 3)]
)
def test_the_first_call_frees_its_argument_and_its_result_without_the_collector(fn):
    compiled, x = unfused(fn), torch.ones(3)
    gc.disable()
    try:
        references = weakref.ref(x), weakref.ref(compiled(x))
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_only_what_is_read_of_a_container_is_guarded():
    def fn(x, items, words, table):
        items.append(None)
        return x * (len(items) + len(table) + (5 in words) + bool(words))

    def first_and_last(x, items):
        return x * items[0] + items[-1] + sum(items[2:4])

    def scenario(jit):
        items, words, table = list(range(1000)), set(range(1000)), dict.fromkeys(range(1000))
        made[:], seen = (jit(fn), jit(first_and_last)), []
        for change in (list, items.reverse, words.clear, table.popitem):
            change()
            seen += [made[1](X, items), made[0](X, items, words, table), items.pop()]
        return seen

    made = []
    assert_like_eager(scenario)
    for compiled in made:
        assert len(str(thunder.last_prologue_traces(compiled)[-1])) < 3000


def unrolled(x):
    for _ in range(30_000):
        x = x + 1
    return x


def counting(x):
    return x * sum(1 for _ in range(1_000_000))


def recursive(x, depth=500):
    return recursive(x, depth - 1) if depth else x + 1


@pytest.mark.parametrize("fn", [unrolled, counting, recursive])
def test_what_is_too_large_runs_eagerly(fn):
    with pytest.warns(FallbackWarning, match="too large to trace"):
        assert torch.equal(unfused(fn)(X), fn(X))


def test_fullgraph_forbids_that_too():
    with pytest.raises(thunder_amp.UnsupportedError, match="would make more than 20,000 torch calls"):
        unfused(unrolled, fullgraph=True)(X)


def test_only_what_is_read_of_an_array_is_guarded():
    table = np.zeros((50, 4), np.float32)
    fn = unfused(lambda: torch.from_numpy(table[1]) + float(table[2, 0]) + len(table))
    for row, traces in ((0, 1), (3, 1), (1, 2), (2, 3)):
        table[row] += 1
        assert_same(fn(), torch.from_numpy(table[1]) + float(table[2, 0]) + 50)
        assert thunder.cache_misses(fn) == traces
