"""Views of tensors whose sizes are symbols, or that are written into or resized."""

import pytest
import thunder
import torch

from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients, unfused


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
