"""Programs that eager autocast gets wrong or rejects. The reference is eager with the casts written out."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import thunder_amp
from tests.cache.support import assert_same, unfused

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(params=[unfused, thunder_amp.jit], ids=["unfused", "fused"])
def jit(request):
    return request.param


@pytest.fixture
def x():
    return torch.randn(5, 6, requires_grad=True)


@pytest.fixture
def w():
    return torch.randn(6, 6, requires_grad=True)


def linear(x, w):
    return F.linear(x, w)


def by_hand(x, w, dtype=BF16):
    with torch.autocast("cpu", enabled=False):
        return F.linear(x.to(dtype), w.to(dtype))


def test_an_optimizer_steps_inside_the_region(jit, x, w):
    compiled, optimizer = jit(linear), torch.optim.SGD([w], lr=0.5)
    with torch.autocast("cpu"):
        for _ in range(3):
            y = compiled(x, w)
            assert_same(y, by_hand(x, w))
            y.sum().backward()
            optimizer.step()


def test_a_checkpoint_is_loaded_inside_the_region(jit, x, w):
    layer = nn.Linear(6, 6, bias=False)
    compiled = jit(layer)
    with torch.autocast("cpu"):
        compiled(x)
        layer.load_state_dict({"weight": w})
        assert_same(compiled(x), by_hand(x, w))


def test_a_moving_average_is_swapped_in_through_data(jit, x, w):
    compiled, average = jit(linear), torch.randn_like(w)
    with torch.autocast("cpu"):
        compiled(x, w)
        w.data.copy_(average)
        assert_same(compiled(x, w), by_hand(x, average))


def test_the_function_changes_a_weight_between_two_uses(jit, x, w):
    def around_a_write(x, w):
        with torch.autocast("cpu"):
            first = F.linear(x, w)
            w.add_(1)
            return first, F.linear(x, w)

    compiled = jit(around_a_write)
    with torch.no_grad():
        for _ in range(3):
            expected = by_hand(x, w), by_hand(x, w + 1)
            assert_same(compiled(x, w), expected)


def test_a_disabled_region_surrounds_the_loop(jit, x, w):
    def with_its_own_region(x, w):
        with torch.autocast("cpu"):
            return F.linear(x, w)

    compiled = jit(with_its_own_region)
    with torch.autocast("cpu", enabled=False):
        for _ in range(3):
            assert_same(compiled(x, w), by_hand(x, w))
            w.detach().add_(1)


def test_nested_regions_of_two_dtypes_share_a_weight(jit, x, w):
    def nested(x, w):
        with torch.autocast("cpu", BF16):
            outer = F.linear(x, w)
            with torch.autocast("cpu", FP16):
                return outer, F.linear(x, w)

    assert_same(jit(nested)(x, w), (by_hand(x, w, BF16), by_hand(x, w, FP16)))


def test_the_outer_dtype_returns_after_a_nested_region(jit, x, w):
    compiled = jit(linear)
    with torch.autocast("cpu", BF16):
        with torch.autocast("cpu", FP16):
            inner = compiled(x, w)
        outer = compiled(x, w)
    assert_same((inner, outer), (by_hand(x, w, FP16), by_hand(x, w, BF16)))


def test_two_selective_checkpoints_share_a_weight(jit, x, w):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def block(x, w):
        return F.linear(x, w).relu()

    def twice(x, w):
        hidden = checkpoint(block, x, w, use_reentrant=False, context_fn=contexts)
        return checkpoint(block, hidden, w, use_reentrant=False, context_fn=contexts)

    with torch.autocast("cpu"):
        actual = jit(twice)(x, w)
    expected = by_hand(by_hand(x, w).relu(), w).relu()
    assert_same(actual, expected)
    assert_same(torch.autograd.grad(actual.sum(), (x, w)), torch.autograd.grad(expected.sum(), (x, w)))


def test_the_gradient_of_a_reused_weight_is_summed_in_float32(jit):
    w = torch.ones(1, 1, requires_grad=True)
    inputs = [torch.full([1, 1], value) for value in (1.0, 1.0, 1024.0, 1.0, 1.0)]  # bfloat16 has no 1025
    with torch.autocast("cpu"):
        outputs = jit(lambda inputs, w: [F.linear(x, w) for x in inputs])(inputs, w)
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    assert w.grad.item() == 1028


def test_float16_tensors_are_joined_in_a_bfloat16_region(jit):
    parts = [torch.randn(2, 3, dtype=FP16) for _ in range(2)]
    with torch.autocast("cpu", BF16):
        joined = jit(lambda a, b: torch.cat([a, b]))(*parts)
    assert_same(joined, torch.cat(parts))
