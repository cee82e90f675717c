"""Kept copies do not disturb autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.cache.support import WeightCasts, assert_same, in_region, unfused


@pytest.mark.parametrize("compiler", [unfused, thunder_amp.jit], ids=["unfused", "fused"])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_with_accumulation_follows_eager(options, compiler):
    def train(compiler):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
        compiled, optimizer = compiler(model), torch.optim.AdamW(model.parameters(), lr=0.05, **options)
        for micro_steps in (1, 1, 2, 3, 1):
            for _ in range(micro_steps):
                in_region(compiled, torch.randn(4, 8)).float().square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters())

    assert_same(train(compiler), train(lambda model: model))


@pytest.mark.parametrize("replace", [lambda w: w.detach().neg_(), lambda w: w.data.neg_()], ids=["tracked", "data"])
def test_a_late_backward_uses_the_values_of_its_own_forward(replace):
    def gradients(linear):
        torch.manual_seed(0)
        x, weight = torch.randn(4, 8, requires_grad=True) * 1, nn.Parameter(torch.randn(3, 8))
        early = in_region(linear, x, weight)
        replace(weight)
        late = in_region(linear, x, weight)
        return [torch.autograd.grad(y.sum(), (x, weight)) for y in (early, late)]

    assert_same(gradients(unfused(lambda x, w: F.linear(x, w))), gradients(F.linear))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_made_without_grad_serves_a_training_call(mode):
    layer, x = nn.Linear(8, 3), torch.randn(4, 8, requires_grad=True) * 1
    compiled = unfused(layer)
    expected = torch.autograd.grad(in_region(layer, x).sum(), (x, *layer.parameters()))
    with torch.autocast("cpu"), WeightCasts(layer.parameters()) as casts:
        with mode():
            compiled(x), compiled(x)
        y = compiled(x)
    assert_same(torch.autograd.grad(y.sum(), (x, *layer.parameters())), expected)
    assert casts.count == 2


def test_hooks_fire_once_for_each_backward():
    weight, x, fired = nn.Parameter(torch.randn(8, 8)), torch.randn(2, 8), []
    weight.register_hook(lambda gradient: fired.append(gradient.dtype))
    weight.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))
    compiled = unfused(lambda x, w: F.linear(F.linear(x, w), w))
    for _ in range(3):
        with torch.autocast("cpu"):
            y = compiled(x, weight) + compiled(x, weight)
        y.sum().backward()
    assert fired == [torch.float32, "accumulated"] * 3
