"""A backward of several nodes, and a second derivative, where autograd runs them on the device's thread."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.autograd.graphs import Squashes
from tests.autograd.support import large_layers
from tests.cuda.support import needs_cuda, randn
from tests.helpers import ROUNDED, assert_like_eager, eager, gradients

pytestmark = needs_cuda


@pytest.mark.parametrize("second_order", [False, True])
def test_buckets_and_a_returned_activation(second_order):
    def scenario(jit):
        model, x = large_layers().cuda(), randn(4, 512, requires_grad=True)

        def halves(x):
            hidden = model[:4](x)
            return model[4:](F.dropout(hidden, 0.5)).float().square().sum(), hidden

        with torch.autocast("cuda", torch.bfloat16, cache_enabled=jit is not eager):
            loss, hidden = jit(halves)(x)
        slopes = torch.autograd.grad(loss, [x, hidden], create_graph=second_order, retain_graph=True)
        total = loss + slopes[0].square().sum()
        return slopes, gradients(total, *(layer[0].weight for layer in model))

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.parametrize("layer", [Squashes.apply, lambda x: checkpoint(lambda x: x.sin(), x, use_reentrant=False)])
def test_a_gradient_inside_passes_interpreted_code(layer):
    def slope(x):
        return torch.autograd.grad(layer(x * 2).square().sum(), x)

    assert_like_eager(lambda jit: jit(slope, fullgraph=True)(randn(4, requires_grad=True)))


def test_a_gradient_inside_passes_a_checkpoint_with_weights():
    def scenario(jit):
        layer, x = torch.nn.Linear(4, 4).cuda(), randn(2, 4, requires_grad=True)

        def slope(x):
            y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)
            return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

        result = jit(slope, fullgraph=True)(x)
        return result, gradients(result, x, *layer.parameters())

    assert_like_eager(scenario)
