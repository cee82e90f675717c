"""A custom Function or a checkpoint sees the objects that it would in eager, as they are when it runs."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function, grad
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_like_eager, eager, unfused
from thunder_amp import FallbackWarning


def leaf():
    return torch.randn(3, requires_grad=True)


def with_backward(backward, keep=lambda ctx, *_: None):
    def forward(ctx, x, *more):
        keep(ctx, *more)
        return x * 1

    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


class Settings:
    scale = 1.0


@pytest.mark.parametrize("place", ["class", "instance", "dict", "list", "cell", "tensor"])
def test_a_backward_reads_what_was_set_after_the_forward(place, monkeypatch):
    def scenario(jit):
        monkeypatch.setattr(Settings, "scale", 1.0)
        settings, table, items, scale = types.SimpleNamespace(scale=1.0, tensor=torch.ones(())), {}, [1.0], 1.0

        def backward(ctx, g):
            return g * Settings.scale * settings.scale * table.get("scale", 1) * sum(items) * scale * settings.tensor

        def change():
            nonlocal scale
            scale = 2.0

        changes = {
            "class": lambda: setattr(Settings, "scale", 2.0),
            "instance": lambda: setattr(settings, "scale", 2.0),
            "dict": lambda: table.update(scale=2.0),
            "list": lambda: items.append(1.0),
            "cell": change,
            "tensor": lambda: setattr(settings, "tensor", torch.tensor(2.0)),
        }
        custom, x = with_backward(backward), leaf()
        fn = jit(lambda x: custom.apply(x.sin()).exp().sum())
        unchanged, loss = grad(fn(x), x), fn(x)
        changes[place]()
        if jit is eager:
            return unchanged, grad(loss, x)
        with pytest.warns(FallbackWarning, match="has changed since the forward"):
            return unchanged, grad(loss, x)

    assert_like_eager(scenario)


def test_a_tensor_that_only_a_backward_reads_may_be_written_before_it():
    def scenario(jit):
        scale, x = torch.ones(()), leaf()
        loss = jit(with_backward(lambda ctx, g: g * scale).apply)(x).sum()
        scale.fill_(3)
        return grad(loss, x)

    assert_like_eager(scenario)


@pytest.mark.parametrize("way", ["object", "tensor", "saved", "closure"])
def test_a_second_order_backward_has_the_objects_of_its_own_call(way):
    functions = {
        "object": with_backward(lambda ctx, g: (g * ctx.holder.k, None), lambda ctx, h: setattr(ctx, "holder", h)),
        "tensor": with_backward(lambda ctx, g: (g * ctx.k, None), lambda ctx, h: setattr(ctx, "k", h.k)),
        "saved": with_backward(lambda ctx, g: (g * ctx.saved_tensors[0], None), lambda c, h: c.save_for_backward(h.k)),
    }

    def fn(x, holder):
        custom = functions.get(way) or with_backward(lambda ctx, g: (g * holder.k, None))
        return custom.apply(x, holder).square().sum()

    def scenario(jit):
        compiled, x = jit(fn), leaf()
        return [grad(compiled(x, types.SimpleNamespace(k=torch.tensor(k))), x, create_graph=True) for k in (2.0, 3.0)]

    assert_like_eager(scenario)


def _in_a_function(body, weight):
    return type("Custom", (Function,), {"forward": staticmethod(lambda ctx, w: body(w))}).apply(weight)


@pytest.mark.parametrize(
    "enter",
    [
        _in_a_function,
        lambda body, weight: checkpoint(body, weight, use_reentrant=False),
        lambda body, weight: torch.vmap(lambda x, w: body(w) * x, (0, None))(torch.ones(2), weight),
    ],
)
def test_a_weight_that_torch_hands_on_is_still_the_weight(enter):
    def scenario(jit):
        weight = nn.Parameter(torch.randn(3))
        weight.scale, by_id = 3.0, {id(weight): 5.0}

        def body(w):
            w.uses = getattr(w, "uses", 0) + 1
            facts = isinstance(w, nn.Parameter) + (type(w) is nn.Parameter) + (w is weight)
            return w * getattr(w, "scale", 1.0) * by_id.get(id(w), 1.0) + facts

        with torch.no_grad():
            fn = jit(lambda: enter(body, weight))
            return fn(), fn(), weight.uses

    assert_like_eager(scenario)


def test_a_reentrant_checkpoint_runs_again_to_its_end():
    def scenario(jit):
        runs = []
        jit(lambda x: checkpoint(lambda x: (x.sin(), runs.append(1))[0], x, use_reentrant=True))(
            leaf()
        ).sum().backward()
        return runs

    assert_like_eager(scenario)


def test_a_reentrant_checkpoint_first_runs_without_grad():
    modes = []
    fn = unfused(
        lambda x: checkpoint(lambda x: (modes.append(torch.is_grad_enabled()), x * 2)[1], x, use_reentrant=True)
    )
    with pytest.warns(FallbackWarning, match="reentrant checkpoint"):
        fn(leaf()).sum().backward()
    assert modes == [False, True]


def test_a_gradient_inside_for_arguments_that_become_one():
    def scenario(jit):
        fn, x = jit(lambda a, b: grad((a * b.sin()).sum(), a)), leaf()
        return fn(x, leaf()), fn(x, x)

    assert_like_eager(scenario)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_that_raises_keeps_nothing_alive(create_graph):
    def fail(gradient):
        raise KeyError("from a hook")

    def scenario(jit):
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        hidden, y = jit(lambda x: (h := first(x).tanh(), second(h).tanh()))(torch.ones(4))
        hidden.register_hook(fail)
        with pytest.raises(KeyError, match="from a hook"):
            grad(y.sum(), first.weight, create_graph=create_graph)
        outputs = weakref.ref(hidden), weakref.ref(y)
        del hidden, y
        gc.collect()
        return [output() is None for output in outputs]

    assert scenario(unfused) == scenario(eager) == [True, True]
