"""A number that changes takes two traces, and gives eager's very bits."""

import math
import types

import numpy as np
import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients, regions, unfused

VALUES = (0.1, 0.7, 1 / 3, 0.30000000000000004, 1e-7, 0.999)
TWO_TRACES = {
    "operators": lambda x, t: (x * t + t) / t - (t - x) + t / x + t * x - t,
    "in place": lambda x, t: (x * 2).mul_(t).add_(x, alpha=t).div_(t).addcmul_(x, x, value=-t),
    "arithmetic": lambda x, t: x * ((t + 0.1) + 0.2 - t) + (1 - t) ** 0.5 * x * (t * 3 / 7 % 0.01) * abs(-t),
    "math": lambda x, t: x * math.sqrt(t) + math.cos(t * math.pi / 2) * math.exp(-t) + max(t, 0.5) * round(t, 2),
    "with a size": lambda x, t: x * (t / len(x)) * float(t),
    "temperature": lambda x, t: (x / t).softmax(-1) if isinstance(t, float) and t > 0 and t else x,
    "tensors of it": lambda x, t: x * torch.tensor(t) + torch.full((4,), t) * torch.tensor([t, 1.0, -t, t * t]),
    "comparisons": lambda x, t: x.masked_fill(x > t, t).clamp(min=-t) + torch.full_like(x, t),
}
# The number itself is needed.
FIXED = {
    "power": lambda x, t: x.abs() ** t,
    "dropout": lambda x, t: F.dropout(x, t),
    "epsilon": lambda x, t: F.layer_norm(x, (4,), eps=t),
    "slope": lambda x, t: F.leaky_relu(x, t) + torch.lerp(x, x * x, t) + torch.where(x > 0, x, t),
    "size": lambda x, t: x.repeat(1 + int(t * 4), 1) * math.floor(t * 10),
    "numpy": lambda x, t: x * float(np.exp(t) + np.float32(2) * t + np.array([t, t]).sum()),
    "text": lambda x, t: x * len(f"{t} {t:.3f}" + str(t)) * {0.1: 2}.get(t, 3) * (t in (0.7, 0.999)),
    "caught": lambda x, t: x * _inverse(t - 0.7),
}


def _inverse(value):
    try:
        return 1 / value
    except ZeroDivisionError:
        return 5.0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", [*TWO_TRACES, *FIXED])
def test_a_changing_float(name, dtype):
    fn, made = {**TWO_TRACES, **FIXED}[name], []

    def scenario(jit):
        made.append(jit(fn))
        x = torch.randn(3, 4, dtype=dtype, requires_grad=True)
        return [(y := made[-1](x, t), gradients(y, x)) for t in (VALUES if name in TWO_TRACES else VALUES[:4])]

    assert_like_eager(scenario, tolerance=0)
    assert name in FIXED or thunder.cache_misses(made[-1]) == 2


def _written(x, t):
    y = x * 2
    y[t], y[..., t, 1:] = 0, x[0, 0, 1:]
    return y


PLACES = {
    "attribute": (lambda t: types.SimpleNamespace(t=t), lambda held: held.t),
    "dict": (lambda t: {"t": t}, lambda held: held["t"]),
    "list": (lambda t: [None, t], lambda held: held[1] * held[-1] + held[1]),
    "tuple": (lambda t: (3, ("a", t)), lambda held: held[0] * held[1][1]),
}


@pytest.mark.parametrize("values", [(0, 1, 2, -3), (900, 2, 1, 0), VALUES[:4]])
@pytest.mark.parametrize("place", PLACES)
def test_a_number_inside_something(place, values):
    hold, read = PLACES[place]

    def fn(x, held):
        t = read(held)
        return x * t, torch.tensor([t, 2]), x.new_tensor([t] * 2), torch.as_tensor(t, dtype=torch.bfloat16)

    compiled, x = unfused(fn), torch.randn(3, dtype=torch.float64)
    for t in values:
        assert_same(compiled(x, hold(t)), fn(x, hold(t)), 0)
    assert thunder.cache_misses(compiled) == 2


def test_the_rest_of_a_tuple_is_still_guarded():
    def fn(x, t):
        return x * t[0], t[1:], type(t)

    compiled, x = unfused(fn), torch.ones(2)
    for t in ((0.1, 1), (0.2, 1), (0.3, True), (0.3, 1, 1), (3, 1), [0.3, 1], (0.4, 1.0), (0.5, 2), (0.6, 3)):
        assert repr(compiled(x, t)) == repr(fn(x, t))


@pytest.mark.parametrize(
    "fn", [lambda x, t: x[t], lambda x, t: x[None, 1, ..., t], lambda x, t: x[1:, t, None, t], _written]
)
def test_a_changing_index(fn):
    compiled, x = unfused(fn), torch.randn(5, 5, 5, requires_grad=True)
    for t in (4, 3, 1, 0, 2, -2):
        got, want = compiled(x, t), fn(x, t)
        assert_same((got, gradients(got, x)), (want, gradients(want, x)), 0)
        assert t < 0 or thunder.cache_misses(compiled) <= 2
    with pytest.raises(IndexError):
        compiled(x, 5)


def test_special_values_and_other_types():
    def fn(x, t):
        return 1 / (x * t), t * 0.0 + t, torch.tensor(t)

    compiled, x = unfused(fn), torch.arange(1, 3)
    for t in (0.0, -0.0, math.inf, math.nan, 1e300, 5e-324, -2.5):
        assert repr(compiled(x, t)) == repr(fn(x, t))
    assert thunder.cache_misses(compiled) == 2
    for t in (2, True, np.float64(0.5)):
        assert repr(compiled(x, t)) == repr(fn(x, t))


def test_floats_in_attributes_and_dicts_and_one_that_is_written():
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.time, self.groups = nn.Linear(4, 4), 1.0, [{"lr": 0.1}]

        def forward(self, x):
            self.time -= 0.1
            return (self.linear(x) * self.time).tanh().exp() * self.groups[0]["lr"]

    made = []

    def scenario(jit):
        made.append(jit(model := Sampler()))
        seen = []
        for _ in range(5):
            model.groups[0]["lr"] *= 0.9
            with torch.autocast("cpu"):
                y = made[-1](torch.randn(2, 4))
            seen.append((y, model.time, gradients(y, *model.parameters())))
        return seen

    assert_like_eager(scenario, partitioned, tolerance=0)
    assert thunder.cache_misses(made[-1]) == 2 and regions(thunder.last_traces(made[-1])[-1])
    assert not thunder_amp.explain(made[-1]).unfused


def test_a_scaled_loss_and_second_derivatives():
    def fn(x, weight, labels, scale):
        return F.cross_entropy(x @ weight / scale, labels) * scale

    def scenario(jit):
        compiled, seen = jit(fn), []
        x, weight = torch.randn(6, 8, requires_grad=True), torch.randn(8, 600)
        for scale in VALUES[:3]:
            seen += gradients(compiled(x, weight, torch.arange(6), scale), x)
            (first,) = torch.autograd.grad(compiled(x, weight, torch.arange(6), scale), x, create_graph=True)
            seen += gradients(first, x)
        return seen

    assert_like_eager(scenario, partitioned, 1e-4)


def test_a_branch_on_a_float_is_guarded_and_named():
    compiled, x = unfused(lambda x, t: x * t if 1 - t > 0.5 else x), torch.ones(2)
    for t in (0.1, 0.2, 0.3, 0.8, 0.9, 0.4):
        assert_same(compiled(x, t), x * t if t < 0.5 else x, 0)
    assert thunder_amp.explain(compiled).recompilations == [
        "t is no longer 0.1, but 0.2",
        "((1 - t) > 0.5) is no longer True, but False",
    ]


def test_a_float_that_cannot_be_a_symbol_leaves_sizes_symbolic():
    def fn(x, t):
        return x.abs() ** t

    compiled = unfused(fn)
    for length, t in ((2, 0.5), (3, 0.7), (4, 0.7), (5, 0.7)):
        x = torch.randn(length, requires_grad=True)
        assert_same(gradients(compiled(x, t), x), gradients(fn(x, t), x), 0)
    assert thunder.cache_misses(compiled) == 2


@pytest.mark.parametrize(("dynamic", "traces"), [(True, [1, 1]), (None, [2, 3]), (False, [3, 5])])
def test_dynamic(dynamic, traces):
    def fn(x, count, scale):
        return x * count * scale

    compiled, counts = unfused(fn, dynamic=dynamic), []
    for calls in ([(n, n + 5, 0.5) for n in (2, 3, 4)], [(4, 9, scale) for scale in (0.6, 0.7)]):
        for length, *numbers in calls:
            assert_same(compiled(x := torch.randn(length), *numbers), fn(x, *numbers), 0)
        counts.append(thunder.cache_misses(compiled))
    assert counts == traces


def test_dynamic_leaves_a_layers_settings_fixed_and_gives_a_caches_layers_the_same_symbols():
    def fn(convolution, cache):
        return [convolution(layer.keys) for layer in cache]

    compiled, convolution = unfused(fn, dynamic=True), nn.Conv1d(3, 2, 3, stride=2, padding=1)
    for lengths in ((5, 5, 5), (8, 8, 8), (5, 6, 7)):
        cache = [types.SimpleNamespace(keys=torch.randn(2, 3, length)) for length in lengths]
        assert_same(compiled(convolution, cache), fn(convolution, cache))
        if lengths[0] == lengths[1]:
            assert thunder.cache_misses(compiled) == 1 and len(thunder.compile_stats(compiled).last_sizes) <= 3


def test_dynamic_is_checked():
    with pytest.raises(TypeError, match="dynamic must be a bool"):
        unfused(torch.sin, dynamic="yes")
    with pytest.raises(ValueError, match="dynamic=True contradicts cache='constant values'"):
        unfused(torch.sin, dynamic=True, cache="constant values")
