"""Views that are made together or past the dispatcher, and traces that run without autograd's tracking."""

from contextlib import nullcontext

import pytest
import thunder
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients, unfused
from thunder_amp._fusion import Views
from thunder_amp._jit import untracked
from thunder_amp._torch.dispatch import TorchDispatchMode


def heads(x):
    return [part.unflatten(-1, (2, 2)).transpose(0, 1) for part in x.chunk(3, -1)]


def products(x):
    q, k, v = heads(x)
    return torch.bmm(torch.bmm(q, k.mT), v)


def merged(fn):
    return [op for op in thunder.last_traces(fn)[-1].ops if isinstance(op.target, Views)]


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def test_the_views_of_a_tensor_take_one_line_and_follow_its_offset():
    fn, flat = partitioned(products), torch.randn(100)
    for offset in (7, 0, 30):
        x = flat[offset : offset + 60].view(5, 12)
        assert_same(fn(x), products(x))
    (line,) = merged(fn)
    assert len(line.outputs) == 3 and not any(op.is_view for op in thunder.last_traces(fn)[-1].ops)
    assert all(view._base is None for view in line.target(x))  # they did not go through the dispatcher


STRANGE_SOURCES = {
    "other strides": lambda x: x.t().contiguous().t(),
    "gaps": lambda x: x.repeat(1, 2)[:, :12],
    "lazy negation": torch._neg_view,
    "a subclass": lambda x: TwoTensor(x, x.clone()),
}


@pytest.mark.parametrize("make", STRANGE_SOURCES.values(), ids=STRANGE_SOURCES)
@pytest.mark.parametrize("split", [heads, lambda x: list(x.reshape(60).chunk(2))], ids=["heads", "rows"])
def test_a_source_that_is_not_as_it_was_traced(split, make):
    fn, x = partitioned(lambda x: [part.cumsum(0) for part in split(x)]), torch.randn(5, 12)
    fn(x), fn(x)
    (line,) = merged(fn)
    for source in (make(x), make(-x), x):
        views = [getattr(view, "a", view) for view in line.target(source)]
        assert_same(views, [getattr(view, "a", view) for view in split(source)], tolerance=0)


def test_a_mode_sees_the_views():
    fn, x = partitioned(products), torch.randn(5, 12)
    fn(x), fn(x)
    for _ in range(2):
        with Noting() as mode:
            fn(x)
        assert "split" in mode.seen and "transpose" in mode.seen


def test_the_backward_notices_a_write_into_the_base_of_a_saved_view():
    fn, x = partitioned(products), torch.randn(5, 12, requires_grad=True)
    for _ in range(2):
        assert_same(gradients(fn(x), x), gradients(products(x), x))
    assert merged(fn)
    y = fn(x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified .*inplace"):
        y.sum().backward()


def test_a_view_that_is_returned_knows_its_base():
    fn, x = partitioned(lambda x: [*heads(x), *(x.cumsum(0).cumsum(1) for _ in range(4))]), torch.randn(5, 12)
    for _ in range(3):
        view, before = fn(x)[1], x._version
        view.zero_()
        assert view._base is x and x._version == before + 1


def decode(x, cache):
    q, k, v = heads(x)
    cache[0, :, -5:].copy_(k)
    cache[1, :, -5:].copy_(v)
    return torch.bmm(torch.bmm(q, cache[0].mT), cache[1]).cumsum(0).cumsum(1)


@pytest.fixture
def untracked_runs(monkeypatch):
    runs, no_tracking = [], untracked.no_tracking
    monkeypatch.setattr(untracked, "no_tracking", lambda: runs.append(None) or no_tracking())
    return runs


@pytest.mark.parametrize("requires_grad", [False, True])
def test_each_write_into_an_input_is_counted(requires_grad, untracked_runs):
    def scenario(jit):
        fn = jit(lambda x, cache, scale: decode(x, cache) * scale)
        cache, scale = torch.zeros(2, 2, 8, 2), torch.ones((), requires_grad=requires_grad)
        return [(fn(torch.randn(5, 12), cache, scale), cache.clone(), cache._version) for _ in range(3)]

    assert_like_eager(scenario, partitioned)
    assert len(untracked_runs) == 3


def test_writes_are_counted_when_a_mode_turns_the_tracking_on_again():
    fn, x, cache = partitioned(decode), torch.randn(5, 12), torch.zeros(2, 2, 8, 2)
    for calls, mode in enumerate([nullcontext(), nullcontext(), Noting(), Noting(), nullcontext()], 1):
        with mode:
            fn(x, cache)
        assert cache._version == 2 * calls
    first_write = next(op for op in merged(fn) if op.args[0].name == "t_cache")
    assert first_write.target(cache)[0]._base is cache


def test_a_write_is_counted_though_a_later_op_raises(untracked_runs):
    fn = partitioned(lambda x, cache, index: decode(x, cache).index_select(0, index))
    x, cache = torch.randn(5, 12), torch.zeros(2, 2, 8, 2)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fn(x, cache, torch.tensor([9]))
    assert untracked_runs and cache._version == 2


def test_running_statistics_change_uncounted_as_in_eager():
    def scenario(jit):
        norm, x = nn.BatchNorm1d(12, track_running_stats=True), torch.randn(5, 12, requires_grad=True)
        norm.num_batches_tracked = None
        pending, fn = norm(x), jit(lambda x, cache: decode(norm(x), cache))
        with torch.no_grad():
            fn(x, torch.zeros(2, 2, 8, 2))
        return gradients(pending, x), norm.running_mean._version

    assert_like_eager(scenario, unfused)


def test_an_inference_tensor_is_written_only_in_inference_mode():
    fn, x = partitioned(decode), torch.randn(5, 12)
    with torch.inference_mode():
        cache = torch.zeros(2, 2, 8, 2)
        assert_same(fn(x, cache), decode(x, cache))
    fn(x, torch.zeros_like(cache))
    for attempt in (decode, fn):
        with pytest.raises(RuntimeError, match="[Ii]nference"):
            attempt(x, cache)


def test_results_that_share_memory_share_their_count_of_writes():
    def both(x, cache):
        y = decode(x, cache)
        return y, y[1:]

    fn = partitioned(both)
    for _ in range(3):
        whole, part = fn(torch.randn(5, 12), torch.zeros(2, 2, 8, 2))
        before = whole._version
        part.zero_()
        assert whole._version == before + 1


@pytest.mark.parametrize("through_alias", [False, True])
def test_a_write_into_a_weight_reaches_its_next_product(through_alias, untracked_runs):
    """After a write through an alias the weight is looked up again, and the cache must find that write counted."""

    def scenario(jit):
        layer = nn.Linear(12, 12, bias=False)

        def twice(x, cache, alias):
            first = decode(layer(x).float(), cache)
            (alias if through_alias else layer.weight).neg_()
            return first, layer(x)

        fn = jit(twice, weight_cache="always")
        with torch.no_grad(), torch.autocast("cpu", cache_enabled=fn is not twice):
            return [fn(torch.randn(5, 12), torch.zeros(2, 2, 8, 2), layer.weight.detach()) for _ in range(4)]

    assert_like_eager(scenario, partitioned, tolerance=3e-2)
    assert bool(untracked_runs) != through_alias


def lengthened(x):
    for _ in range(8):
        x = x.cumsum(0).sin()
    return x


def test_a_training_step_runs_untracked(untracked_runs):
    fn, x = unfused(lambda x: lengthened(products(x))), torch.randn(5, 12, requires_grad=True)
    assert_same(gradients(fn(x), x), gradients(lengthened(products(x)), x))
    assert len(untracked_runs) == 2


def saves_a_view_of_its_input(x):
    return lengthened(x.t()[1:].sin())


def saves_a_view_of_its_result(x):
    y = lengthened(x).cumsum(1)
    return y, y.t()[1:].sin()


def returns_a_view_of_what_it_saves(x):
    return lengthened(x).cumsum(1).exp().t()


@pytest.mark.parametrize("jit", [unfused, partitioned])
@pytest.mark.parametrize("fn", [saves_a_view_of_its_input, saves_a_view_of_its_result, returns_a_view_of_what_it_saves])
def test_an_untracked_forward_still_notices_a_write_into_what_it_saved(fn, jit, untracked_runs):
    compiled, x = jit(fn), torch.randn(5, 12, requires_grad=True)
    assert_same(gradients(compiled(x), x), gradients(fn(x), x))
    for attempt in (fn, compiled):
        untracked_runs.clear()
        results = attempt(x)
        first, last = (results[0], results[-1]) if isinstance(results, tuple) else (results, results)
        assert len(untracked_runs) == (attempt is compiled)
        (x if fn is saves_a_view_of_its_input else first).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified .*inplace"):
            last.sum().backward()


def test_an_unsafe_chunk_has_its_own_count_of_writes(untracked_runs):
    def scenario(jit):
        x = torch.randn(4, 3, requires_grad=True)
        y = jit(lambda x: lengthened(torch.mul(*x.unsafe_chunk(2))))(x)
        x.detach().mul_(2)
        return gradients(y, x)

    assert_like_eager(scenario)
    assert untracked_runs


def test_gradients_that_share_memory_share_their_count_of_writes():
    x, y = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    first, second = torch.autograd.grad(unfused(lambda x, y: lengthened(torch.cat([x, y])))(x, y).sum(), (x, y))
    assert first._base is second._base is not None


def test_a_subclass_or_a_mode_gets_the_backwards_ops_taken_apart(untracked_runs):
    def model(x):
        return lengthened(x.t().sin().reshape(60))

    fn, x, grad = unfused(model), torch.randn(5, 12, requires_grad=True), torch.randn(60)
    first, second = fn(x), fn(x)
    untracked_runs.clear()
    (pair,) = torch.autograd.grad(first, x, TwoTensor(grad, -grad))
    with Noting() as mode:
        (plain,) = torch.autograd.grad(second, x, grad)
    assert not untracked_runs and "view" in mode.seen and "reshape" not in mode.seen
    assert_same([pair.a, -pair.b, plain], [*torch.autograd.grad(model(x), x, grad)] * 3)
