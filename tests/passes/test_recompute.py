"""What the backward works out again."""

import dataclasses

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.backends import partitioned
from tests.helpers import assert_like_eager, gradients
from tests.passes.support import CONTEXT, before_and_after, trace_of
from tests.verifier import checked
from thunder_amp._cpu import products
from thunder_amp._ir import Number, Value
from thunder_amp._transforms.passes import Pair
from thunder_amp._transforms.recompute import recompute_cheap_values

aten = torch.ops.aten


def test_the_narrow_source_of_a_cast_is_saved(build):
    x, grad = build.value([4], torch.float32), build.value([4], torch.float32)
    narrow = build.call(aten.mm.default, (x, x), build.value([4], torch.bfloat16))
    wide = build.cast(narrow, torch.float32)
    forward = trace_of(build, [x], ((build.pointwise(aten.sin.default, wide),), (wide,)))
    backward = trace_of(build, [wide, grad], (build.pointwise(aten.mul.Tensor, grad, wide),))
    forward, backward = checked(recompute_cheap_values)(Pair(forward, backward), CONTEXT)
    assert [value.name for value in forward.results[1]] == [narrow.name] and backward.ops[0].is_cast


@pytest.mark.parametrize("is_slow", [False, True])
def test_beside_slow_products_the_rest_of_a_saved_views_base_is_used_too(build, is_slow):
    x, grad = build.value([4, 4], torch.float32), build.value([4], torch.float32)
    both = build.call(aten.mm.default, (x, x), build.like(x.meta))
    first, second = (build.view(aten.select.int, (both, 0, i), build.like(grad.meta)) for i in range(2))
    sine = build.pointwise(aten.sin.default, second)
    forward = trace_of(build, [x], ((build.pointwise(aten.add.Tensor, first, sine),), (first, sine)))
    result = build.pointwise(aten.mul.Tensor, build.pointwise(aten.mul.Tensor, grad, first), sine)
    pair = Pair(forward, trace_of(build, [first, sine, grad], (result,)))
    forward, _ = checked(recompute_cheap_values)(pair, dataclasses.replace(CONTEXT, is_slow=lambda op: is_slow))
    assert {value.name for value in forward.results[1]} == ({both.name} if is_slow else {first.name, sine.name})


def test_a_pair_with_nothing_to_work_out_again_stays_as_it_is():
    before, after = before_and_after(recompute_cheap_values, torch.mm, torch.ones(2, 2), nn.Parameter(torch.ones(2, 2)))
    assert after.forward is before.forward and after.backward is before.backward


def saved_bytes(pair):
    return sum(x.meta.nbytes for x in pair.forward.results[1] if isinstance(x, Value))


def widened(x, w):
    return (x @ w).float().sin().cos()


def scaled_by_its_length(x, w):
    y = x @ w
    return (y.sin() * len(x)).cos() * y


def through_views(x, w):
    y = (x @ w).view(2 * len(x), -1)
    return y[1:].float().sin().cos() * y[:-1]


def normed(x, w):
    return F.layer_norm(F.gelu(x @ w).float(), [8]).sin().cos() @ w


@pytest.mark.parametrize("is_slow", [False, True], ids=["beside quick products", "beside slow ones"])
@pytest.mark.parametrize("fn", [widened, scaled_by_its_length, through_views, normed])
def test_less_is_saved_and_one_backward_serves_each_size(fn, is_slow, monkeypatch, verified_results):
    monkeypatch.setattr(products, "_is_large_product", lambda op: is_slow and op.target is torch.ops.aten.mm.default)
    monkeypatch.setattr(products, "_LONG_WORK", 1)

    def batch(rows):
        x = torch.randn(rows, 8, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0)
        return x

    before, after = before_and_after(recompute_cheap_values, fn, batch(64), nn.Parameter(torch.randn(8, 8)))
    assert saved_bytes(after) < saved_bytes(before)
    assert any(isinstance(x, Number) for x in after.backward.args)

    def scenario(jit):
        compiled, w = jit(fn), nn.Parameter(torch.randn(8, 8))
        batches = [batch(rows) for rows in (64, 5, 9)]
        with torch.autocast("cpu", cache_enabled=False):
            results = [compiled(x, w) for x in batches]  # each backward must get the size of its own forward
        assert compiled is fn or thunder.cache_misses(compiled) == 1
        return [(y, gradients(y, x, w)) for x, y in zip(batches, results, strict=True)]

    assert_like_eager(scenario, partitioned)
