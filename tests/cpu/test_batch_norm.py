"""Batch norm in training, for channels-last images."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, gradients
from thunder_amp._cpu import batch_norm, kernels, products


@pytest.fixture(params=["ours", "torch's"])
def kernel(request, monkeypatch):
    if request.param == "ours":
        assert batch_norm._library() is not None
    else:
        monkeypatch.setattr(batch_norm, "_library", lambda: None)


def image(*shape, mean=0.0):
    return (torch.randn(shape) + mean).bfloat16().contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (3, 37, 5, 7), (2, 64, 40, 41)])
@pytest.mark.parametrize("mean", [0.0, 200.0])
def test_the_statistics_and_the_gradients_are_those_of_float64(kernel, shape, mean):
    x, grad, weight = image(*shape, mean=mean), image(*shape), torch.randn(shape[1])
    running = [torch.randn(shape[1]), torch.rand(shape[1])]
    exact_running = [vector.double() for vector in running]
    leaves = [t.double().contiguous().requires_grad_() for t in (x, weight, weight)]
    y, exact_mean, exact_inverse = torch.native_batch_norm(*leaves, *exact_running, True, 0.25, 1e-3)

    mean, inverse, factor, summand = batch_norm.batch_statistics(x, weight, weight, running, 0.25, 1e-3)
    torch.testing.assert_close(x.double() * factor + summand, y, rtol=0, atol=5e-3)
    for result, wanted in zip((mean, inverse, *running), (exact_mean, exact_inverse, *exact_running), strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=1e-5)
    results = batch_norm.batch_norm_backward(grad, x, weight, mean, inverse, [True] * 3)
    for result, wanted in zip(results, torch.autograd.grad(y, leaves, grad.double()), strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=2**-8, atol=2e-3)


def test_special_values_spoil_only_their_own_channels():
    x = image(4, 6, 9, 9)
    x[0, 0, 0, 0], x[2, 1, 3, 3], x[1, 2, 0, 1], x[:, 3] = torch.inf, -torch.inf, torch.nan, 3e4
    mean, variance = running = torch.zeros(6), torch.zeros(6)
    batch_norm.batch_statistics(x, torch.ones(6), torch.ones(6), running, 1.0, 1e-5)
    torch.testing.assert_close(mean, x.float().mean((0, 2, 3)), equal_nan=True)
    torch.testing.assert_close(variance, x.float().var((0, 2, 3)), equal_nan=True)


class Residual(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(24, 24, 1, bias=False), nn.BatchNorm2d(24, **settings)) for _ in range(2)
        )

    def forward(self, x):
        y = F.silu(self.first(x))
        return (self.second(y) + y).tanh()


@pytest.mark.parametrize(
    "jit, settings",
    [
        (partitioned, {}),
        (partitioned, {"track_running_stats": False}),
        pytest.param(thunder_amp.jit, {}, marks=pytest.mark.slow),
    ],
)
def test_a_residual_block_trains_as_in_eager_and_saves_no_activation(monkeypatch, jit, settings):
    monkeypatch.setattr(kernels, "has_native_products", lambda dtype: True)
    monkeypatch.setattr(products, "_LONG_WORK", 1)
    made = []

    def scenario(jit):
        model, seen = Residual(**settings), []
        made.append(jit(model))
        for _ in range(2):
            x = torch.randn(3, 24, 17, 19, requires_grad=True)
            with torch.autocast("cpu"):
                y = made[-1](x)
            seen.append((y, gradients(y, x, *model.parameters()), [b.clone() for b in model.buffers()]))
        return seen

    assert_like_eager(scenario, jit, 2**-6)
    assert str(thunder.last_traces(made[-1])[-1]).count("= batch_statistics(") == 2
    backward = str(thunder.last_backward_traces(made[-1])[-1])
    assert backward.count("= batch_norm_backward(") == 2
    assert "aten.silu(" in backward and "aten.tanh(" in backward
