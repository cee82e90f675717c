"""What the backward works out again, in a trace whose sizes are symbols."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.backends import partitioned
from tests.helpers import assert_like_eager, gradients
from tests.passes.support import before_and_after
from thunder_amp._cpu import products
from thunder_amp._ir import Number, Value
from thunder_amp._transforms.recompute import recompute_cheap_values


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
