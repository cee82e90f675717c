"""After any change of a weight, the next call gives what eager gives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import thunder_amp
from tests.cache.support import WeightCasts, assert_same, in_region, unfused
from tests.cache.writes import WRITES

WIDTH = 72  # too large for a weight to be covered by its sample
X = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1))


def product(x, weight):
    return F.linear(x, weight)


def other_product(x, weight):
    return x @ weight


# Compiled once: the weight is an argument, so every test can bring its own.
FUNCTIONS = {f: unfused(f) for f in (product, other_product)}
IN_REGION_ONLY = unfused(product, weight_cache="region")


def expected(function, weight, dtype=torch.bfloat16):
    """Eager's result, from a clone that eager's own cache cannot have seen."""
    return in_region(function, X, weight.detach().clone(), dtype=dtype)


def check(layer, function=product, compiled=None, dtype=torch.bfloat16):
    actual = in_region(compiled or FUNCTIONS[function], X, layer.weight, dtype=dtype).detach()
    assert_same(actual, expected(function, layer.weight, dtype))
    return actual


@pytest.fixture(scope="module")
def module_and_compiled():
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    return layer, unfused(layer)


@pytest.mark.parametrize("memory", ["private", "shared"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_module_is_seen(name, memory, module_and_compiled):
    layer, compiled = module_and_compiled
    layer.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
    if memory == "shared":
        layer.share_memory()
    # Only small weights in shared memory are kept, and only for a region, so there the write has to come inside one.
    with torch.autocast("cpu", enabled=False) if memory == "shared" else nullcontext():
        with WeightCasts([layer.weight]) as casts:
            for _ in range(3):
                before = in_region(compiled, X).detach()
        assert casts.count == 1
        del casts
        WRITES[name](layer)
        after = in_region(compiled, X)
        assert_same(after, expected(product, layer.weight))
        assert not torch.equal(after, before)


def test_a_weight_that_moves_within_its_flat_buffer_is_cast_again():
    layer, flat = nn.Linear(WIDTH, WIDTH, bias=False), torch.randn(2, WIDTH, WIDTH)
    for part in (0, 1, 0):
        layer.weight.data = flat[part]
        for _ in range(4):  # until the look-up takes its quickest way
            check(layer)


CALLS = st.tuples(
    st.sampled_from([product, other_product]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.sampled_from([torch.enable_grad, torch.no_grad]),
)
EVENTS = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.one_of(CALLS, CALLS, st.sampled_from(sorted(WRITES)), st.sampled_from(["region", "train", "tie", "limit"])),
    ),
    min_size=8,
    max_size=30,
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(EVENTS, st.booleans(), st.booleans())
def test_random_sequences(events, one_region, flat):
    torch.manual_seed(0)
    thunder_amp.set_cache_limit(None)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    if flat:
        nn.utils.vector_to_parameters(torch.randn(2 * WIDTH * WIDTH), layers.parameters())
    with torch.autocast("cpu", enabled=False) if one_region else nullcontext():
        for index, event in events:
            layer = layers[index]
            if event == "region":
                check(layer, compiled=IN_REGION_ONLY)
            elif event == "train":
                in_region(FUNCTIONS[product], X, layer.weight).sum().backward()
            elif event == "tie":
                layer.weight.data = layers[1 - index].weight.data
            elif event == "limit":
                thunder_amp.set_cache_limit([None, 3 * WIDTH * WIDTH][index])
            elif event in WRITES:
                check(layer), check(layer)  # so that there is something to go stale
                WRITES[event](layer)
            else:
                function, dtype, grad_mode = event
                with grad_mode():
                    check(layer, function, dtype=dtype)
        for layer in layers:
            for function in FUNCTIONS:
                check(layer, function)


@pytest.mark.parametrize("taken", ["before", "after"])
@pytest.mark.parametrize("kind", ["numpy", "dlpack", "flat buffer"])
def test_repeated_writes_through_a_lasting_view(kind, taken):
    layer, flat = nn.Linear(WIDTH, WIDTH, bias=False), torch.randn(2, WIDTH, WIDTH)
    if kind == "flat buffer":
        layer.weight.data = flat[1]
    with torch.autocast("cpu", enabled=False):
        if taken == "after":
            check(layer), check(layer)
        if kind == "dlpack":  # torch cannot tell such a view from its own, so only a sample guards it
            view = torch.from_dlpack(layer.weight.detach())
        else:
            view = (layer.weight.detach().numpy() if kind == "numpy" else flat[1])[3:4, 4:5]
        for _ in range(3):
            check(layer), check(layer)
            view += 1
        check(layer)


def test_a_write_inside_the_function_reaches_the_next_call():
    def decay(x, weight):
        result = F.linear(x, weight)
        weight.mul_(0.5)
        return result

    layer, compiled = nn.Linear(WIDTH, WIDTH, bias=False), unfused(decay)
    with torch.no_grad():
        for _ in range(3):
            before = check(layer)
            assert_same(in_region(compiled, X, layer.weight), before)
            assert not torch.equal(check(layer), before)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, alias: alias.add_(1),
        lambda weight, alias: weight.data.add_(1),
        lambda weight, alias: weight.detach()[1].mul_(2),
        lambda weight, alias: torch._foreach_add_([weight], 1),
    ],
    ids=["another argument", "data", "view", "foreach"],
)
def test_a_write_inside_the_function_reaches_the_next_use(write):
    def around_a_write(weight, alias):
        transposed = weight.t()
        before = X @ transposed
        write(weight, alias)
        return before, X @ transposed

    ours = nn.Parameter(torch.randn(WIDTH, WIDTH))
    eagers, compiled = nn.Parameter(ours.detach().clone()), unfused(around_a_write)
    with torch.no_grad():
        for _ in range(3):
            assert_same(in_region(compiled, ours, ours.data[0]), in_region(around_a_write, eagers, eagers.data[0]))


def test_each_thread_sees_the_writes_of_the_others(monkeypatch):
    # They write only between barriers. Unaware of that, the cache would now and then put off marking, and cast again.
    monkeypatch.setattr("thunder_amp._cache.threads.others_may_write", lambda: False)
    layer, turn = nn.Linear(WIDTH, WIDTH, bias=False), threading.Barrier(3, timeout=60)
    for function in FUNCTIONS:
        check(layer, function)
    before = thunder_amp.cache_info().misses

    def work(index):
        try:
            for step in range(30):
                if step % 3 == index:
                    layer.weight.data[step] += 1
                turn.wait()
                for function in (*FUNCTIONS, *FUNCTIONS):
                    check(layer, function)
                turn.wait()
        except AssertionError:
            turn.abort()
            raise

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert thunder_amp.cache_info().misses - before == 30


def test_threads_whose_weights_come_and_go():
    def work(_):
        for step in range(40):
            layer = nn.Linear(WIDTH, WIDTH, bias=False)
            layer.cycle = [layer] if step % 2 else None  # dies in the collector, at a moment of its choosing
            check(layer), check(layer, compiled=IN_REGION_ONLY)
            layer.weight.data.neg_()
            check(layer)
            if step % 10 == 0:
                thunder_amp.clear_cache()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    info = thunder_amp.cache_info()
    assert info.bytes == info.entries * 2 * WIDTH * WIDTH
