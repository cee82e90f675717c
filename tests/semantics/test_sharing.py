"""Modules of one class that are compiled one by one share their traces."""

import gc
import weakref

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.helpers import assert_like_eager, assert_same, gradients, unfused
from thunder_amp._jit import compiler


class Layer(nn.Module):
    def __init__(self, width=4, activation=torch.tanh, mode="add"):
        super().__init__()
        self.linear, self.norm, self.activation, self.mode = (
            nn.Linear(4, width),
            nn.BatchNorm1d(width),
            activation,
            mode,
        )
        self.outputs = []

    def forward(self, x):
        y = self.activation(self.norm(self.linear(x)))[:, :4]
        self.outputs.append(y.detach())
        return x + y if self.mode == "add" else x * y


@pytest.fixture
def captures(monkeypatch):
    seen, stock = [], compiler.capture
    monkeypatch.setattr(compiler, "capture", lambda *args, **kwargs: seen.append(1) or stock(*args, **kwargs))
    return seen


def compile_forward(layer):
    layer.forward = unfused(layer.forward)
    return layer


def compile_in_place(layer):
    layer.compile(backend="thunder_amp", options={"executors": ["torch"]})
    return layer


@pytest.mark.parametrize("jit", [unfused, compile_forward, compile_in_place])
def test_layers_take_the_traces_of_one(jit, captures):
    torch.compiler.reset()

    def scenario(jit):
        model, seen = nn.Sequential(*(jit(Layer()) for _ in range(4))), []
        for rows in (3, 5, 7):
            for layer in model:
                layer.outputs.clear()
            with torch.autocast("cpu"):
                y = model(torch.randn(rows, 4, requires_grad=True))
            seen += [y, gradients(y, *model.parameters()), [list(layer.outputs) for layer in model]]
        return seen, list(model.buffers())

    assert_like_eager(scenario, jit)
    assert len(captures) == 4  # for a leaf and for a result, with fixed sizes and with symbols


def test_what_differs_gets_its_own_trace():
    made = []

    def scenario(jit):
        hooked, frozen = Layer(), Layer().requires_grad_(False)
        hooked.linear.register_forward_hook(lambda module, args, result: result * 2)
        layers = [Layer(), Layer(6), Layer(activation=torch.relu), Layer(mode="mul"), Layer().eval(), hooked, frozen]
        made[:] = map(jit, [*layers, Layer()])
        return [layer(torch.randn(3, 4)) for layer in made]

    assert_like_eager(scenario)
    assert list(map(thunder.cache_misses, made)) == [1] * 7 + [0]


@pytest.mark.parametrize(
    "options",
    [{"policy": {"linear": torch.float32}}, {"weight_cache": "always"}, {"dynamic": True}, {"fullgraph": True}],
)
def test_each_keeps_its_options(options):
    layers = [unfused(Layer()), unfused(Layer(), **options), unfused(Layer(), **options), unfused(Layer())]
    with torch.autocast("cpu"):
        for layer in layers:
            layer(torch.randn(3, 4))
    first, second, third, fourth = (thunder.last_traces(layer)[-1] for layer in layers)
    assert first is fourth is not second is third


def test_policies_that_no_guard_sees():
    def dtypes(models, **options):
        with torch.autocast("cpu"):
            return [model(torch.randn(3, 4)).dtype for model in [unfused(x, **options) for x in models]]

    wanted = [torch.bfloat16, torch.float32, torch.bfloat16]
    inside = [nn.Sequential(unfused(nn.Linear(4, 4), policy={"Linear": dtype})) for dtype in wanted]
    assert dtypes(inside) == wanted

    class Holder(nn.Module):
        def __init__(self, is_one):
            super().__init__()
            self.used = nn.Linear(4, 4)
            self.named = self.used if is_one else nn.Linear(4, 4)

        def forward(self, x):
            return self.used(x)

    assert dtypes(map(Holder, (False, True, False)), policy={"named": torch.float32}) == wanted


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: torch.randn(4), lambda own: own),
        (lambda: torch.randn(4).mul, lambda own: own(2)),
        (lambda: (lambda scale: lambda: scale)(torch.randn(4)), lambda own: own()),
        (lambda: torch.Generator().manual_seed(torch.randint(99, ()).item()), lambda own: torch.rand(4, generator=own)),
        (lambda: torch.randn(4).numpy(), torch.from_numpy),
    ],
)
def test_each_computes_with_its_own_state(make, use):
    class Scale(nn.Module):
        def forward(self, x):
            return x * use(self.own)

    def scenario(jit):
        layers = [Scale(), Scale()]
        for layer in layers:
            layer.own = make()
        return [layer(torch.ones(4)) for layer in [*map(jit, layers)] * 2]

    assert_like_eager(scenario)


def test_each_keeps_its_statistics_and_reports():
    first, second = unfused(Layer()), unfused(Layer())
    with torch.autocast("cpu"):
        for layer, rows in ((first, 3), (second, 3), (first, 5), (second, 8), (second, 9)):
            layer(torch.randn(rows, 4))
    assert [(thunder.cache_hits(x), thunder.cache_misses(x)) for x in (first, second)] == [(0, 2), (3, 0)]
    reports = list(map(thunder_amp.explain, (first, second)))
    assert [len(report.recompilations) for report in reports] == [1, 0]
    assert [next(x.bytes for x in report.casts if x.value == "t_x") for report in reports] == [5 * 8, 9 * 8]
    assert thunder.compile_data(second).fn is not thunder.compile_data(first).fn


def test_a_shared_trace_keeps_no_module_alive_and_serves_when_none_may_be_compiled():
    first, second, x = Layer(), Layer().eval(), torch.randn(3, 4)
    watched, compiled = [weakref.ref(first), weakref.ref(first.linear.weight)], unfused(first.eval())
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        (borrower := unfused(second))(x)
    del first, compiled
    gc.collect()
    assert [reference() for reference in watched] == [None, None]
    second.outputs.clear()
    assert_same(borrower(x), second(x))
