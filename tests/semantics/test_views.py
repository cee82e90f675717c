"""Views of tensors whose sizes are symbols, or that are written into or resized."""

import pytest
import thunder
import torch
from torch import nn

from tests.backends import partitioned
from tests.helpers import EXACT, ROUNDED, assert_like_eager, assert_same, gradients, unfused


def regroup(x, rows):
    y = (x * 2).reshape(rows, 1, -1)
    return y, y.stride(), y.transpose(0, 2).reshape(-1)


def test_one_trace_serves_every_way_to_regroup_a_contiguous_tensor():
    compiled = unfused(regroup, cache="symbolic values")
    for shape, rows in (((4, 8, 6), 32), ((4, 8, 6), 64), ((3, 5, 7), 21), ((2, 3, 4), 2)):
        x = torch.randn(shape, requires_grad=True)
        got, want = compiled(x, rows), regroup(x, rows)
        assert_same(*([y, strides[0], gradients(z.square().sum(), x)] for y, strides, z in (got, want)))
    assert not thunder.compile_stats(compiled).recompilations
    for rows in (1, 24):
        assert_same(compiled(x, rows), regroup(x, rows))
    for rows in (5, 0, -1):
        with pytest.raises(RuntimeError, match="shape|only one dimension"):
            compiled(x, rows)


def test_an_argument_whose_gaps_come_and_go():
    compiled, x = unfused(torch.sin), torch.randn(2, 3, 8)
    for view in (x[..., ::2], x[:1, :, :4].contiguous().expand(2, 3, 4), x[..., 4:]):
        assert_same(compiled(view), view.sin())


@pytest.mark.parametrize(
    "write",
    [lambda y: y.masked_fill_(y > 3, 0), lambda y: y.masked_fill_(y[0] > 3, 0), lambda y: y.mvlgamma_(1)],
    ids=["mask", "broadcast mask", "mvlgamma"],
)
def test_a_write_in_place_keeps_a_transposed_layout(write):
    def fn(x):
        y = write(x.t().exp() + 2)
        return y, y.as_strided((12,), (1,))

    x = torch.randn(4, 3)
    got, want = unfused(fn)(x), fn(x)
    assert_same(got, want)
    assert got[0].stride() == want[0].stride()


RESIZINGS = {
    "to another shape": lambda y: y.resize_(2, 8),
    "to fewer elements": lambda y: y.resize_as_(torch.empty(3, 2)),
    "to more": lambda y: y.resize_(5, 4)[4].zero_(),
    "by out=": lambda y: torch.cumsum(torch.ones(3, 4), 0, out=y.resize_(0)),
}


@pytest.mark.parametrize("jit", [unfused, partitioned])
@pytest.mark.parametrize("resize", RESIZINGS.values(), ids=RESIZINGS)
def test_a_view_keeps_its_shape_when_its_base_is_resized(resize, jit):
    def fn(x):
        y = x.cumsum(0)
        transposed, row, detached = y.t(), y[1], y.detach()
        resize(y)
        return y.cumsum(0), transposed.t().cumsum(0), row.cumsum(0), detached.cumsum(0), (transposed + 1) * 2

    def scenario(jit):
        compiled = jit(fn)
        return [compiled(torch.randn(4, 4)) for _ in range(2)]

    assert_like_eager(scenario, jit)


def test_resizing_a_detached_argument_leaves_the_callers_shape():
    def scenario(jit):
        x = torch.randn(4, 4)
        return jit(lambda x: x.detach().resize_(2, 3).cumsum(0))(x), x

    assert_like_eager(scenario)


@pytest.mark.parametrize("jit", [unfused, partitioned])
def test_a_resized_result_is_no_view(jit):
    y = jit(lambda x: torch.mm(x, x, out=x.new_empty(0)))(torch.randn(4, 4))
    assert y._base is None and y.detach_() is y


def test_a_large_temporary_grows_after_a_weight_was_cached():
    def doubled(x, calls):
        calls.add_(1)
        return torch.cat([x, x], out=(x.sin() * 2).resize_(0)) @ torch.empty_like(x).resize_(256, 300).fill_(2)

    def scenario(jit):
        with torch.autocast("cpu"), torch.no_grad():
            jit(nn.Linear(4, 4))(torch.ones(4))
        fn, calls = jit(doubled), torch.zeros(())
        return [fn(torch.randn(256, 256), calls) for _ in range(5)]

    assert_like_eager(scenario, partitioned)


FROZEN = {
    "a linear layer on three dimensions": lambda: nn.Linear(6, 6),
    "a flattened convolution": lambda: nn.Sequential(nn.Conv1d(4, 2, 1), nn.Flatten()),
    "a view of the input": nn.Flatten,
}


@pytest.mark.parametrize("jit", [unfused, partitioned])
@pytest.mark.parametrize("make", FROZEN.values(), ids=FROZEN)
def test_a_trainable_term_is_added_in_place_to_a_frozen_modules_result(make, jit):
    def scenario(jit):
        frozen, term, results = jit(make().requires_grad_(False)), torch.ones((), requires_grad=True), []
        for _ in range(3):
            x = torch.randn(2, 4, 6)
            y = frozen(x)
            y += term
            results.append((y, x.requires_grad, gradients(y.square().sum() + x.sum(), term)))
        return results

    assert_like_eager(scenario, jit)


WRITES_THROUGH_DATA = {
    "whole": lambda w: w.data.clamp_(-0.1, 0.1),
    "into a view": lambda w: w.data[1:].mul_(0.5).add_(1),
    "detached": lambda w: w.data.detach().t().zero_(),
    "by out=": lambda w: torch.sin(w.data, out=w.data),
    "by an index": lambda w: w.data.__setitem__(torch.tensor([0, 2]), 3.0),
}


@pytest.mark.parametrize("jit", [unfused, partitioned])
@pytest.mark.parametrize("is_low", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("write", WRITES_THROUGH_DATA.values(), ids=WRITES_THROUGH_DATA)
def test_a_write_through_data_is_not_counted(write, is_low, jit):
    def scenario(jit):
        weight, x = nn.Parameter(torch.randn(4, 4)), torch.randn(4, 4, requires_grad=True)

        def layer(x):
            before = x @ weight
            write(weight)
            return before + (x @ weight) * weight

        fn = jit(layer)
        with torch.autocast("cpu", enabled=is_low, cache_enabled=fn is not layer):
            y = fn(fn(x))
        return y, gradients(y, x, weight), weight, weight._version

    assert_like_eager(scenario, jit, ROUNDED if is_low else EXACT)
