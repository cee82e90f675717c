"""A trace is never reused after something that it read has changed."""

import collections
import contextvars
import dataclasses
import enum
import fractions
import functools
import math
import operator
import os
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.helpers import assert_like_eager, unfused

SCALE = 1


class Mode(enum.Enum):
    UP, DOWN = 1, -1


@dataclasses.dataclass
class Settings:
    scale: float

    @property
    def doubled(self):
        return self.scale * 2

    def apply(self, x):
        return x * self.scale


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


Pair = collections.namedtuple("Pair", "scale shift")

ARGUMENTS = {
    "dtype": (lambda x, v: x.to(v), [torch.float16, torch.bfloat16]),
    "function": (lambda x, v: v(x), [torch.relu, torch.tanh, F.gelu, lambda x: x + 1, lambda x: x + 2]),
    "closure": (lambda x, v: v(x), [(lambda k: lambda x: x * k)(n) for n in (1.5, 2.5)]),
    "default": (lambda x, v: v(x), [lambda x, k=k: x * k for k in (1.5, 2.5)]),
    "partial": (lambda x, v: v(x), [functools.partial(torch.mul, other=k) for k in (2, 3)]),
    "method": (lambda x, v: v(x), [Settings(2).apply, Settings(3).apply]),
    "optional": (lambda x, v: x if v is None else x + v, [None, torch.ones(3), 2]),
    "number type": (lambda x, v: x.long() * v, [1, 1.0, True, 1j]),
    "signed zero": (lambda x, v: 1 / (x * v), [0.0, -0.0, float("nan")]),
    "int": (lambda x, v: x.repeat(v) + (v % 2 and 5), [2, 3, 4, 1, 7]),
    "enum": (lambda x, v: x * v.value, list(Mode)),
    "string": (lambda x, v: getattr(x, v)(), ["sin", "cos"]),
    "slice": (lambda x, v: x[v], [slice(1), slice(2), ..., [0, 2], [1, 2]]),
    "list": (lambda x, v: x * sum(v), [[1], [1, 2], [2, 2], []]),
    "tensors": (lambda x, v: torch.stack([x, *v]), [[torch.ones(3)], [torch.zeros(3)], [torch.ones(3)] * 2]),
    "dict": (lambda x, v: x * v.get("a", 7) + len(v), [{}, {"a": 1}, {"a": 2}, {"b": 1}]),
    "keywords": (lambda x, v: x.clamp(**v), [{"min": 0}, {"max": 0}, {"max": -1}]),
    "set": (lambda x, v: x + (1 in v), [{1}, {2}]),
    "nested": (lambda x, v: x * v["a"][0][1], [{"a": [(0, [1][0])]}, {"a": [[0, 2]]}, {"a": [[0, 3]]}]),
    "dataclass": (lambda x, v: x * v.doubled, [Settings(1), Settings(2)]),
    "equality": (lambda x, v: x + (v == Settings(1)), [Settings(1), Settings(2)]),
    "slots": (lambda x, v: x * v.scale, [Slotted(1), Slotted(2)]),
    "namedtuple": (lambda x, v: x * v.scale, [Pair(1, 0), Pair(2, 0)]),
    "namespace": (lambda x, v: x * getattr(v, "k", 9), [types.SimpleNamespace(), types.SimpleNamespace(k=2)]),
    "user dict": (lambda x, v: x.clamp(**v), [collections.UserDict(min=0), collections.UserDict(min=1)]),
    "numpy": (lambda x, v: x * torch.as_tensor(v).sum() + v[0], [np.ones(2), np.zeros(2)]),
    "numpy scalar": (lambda x, v: x * v, [np.float32(1), np.float32(2)]),
    "fraction": (lambda x, v: x * float(v + 1), [fractions.Fraction(1, 2), fractions.Fraction(1, 3)]),
    "int subclass": (lambda x, v: x * len(range(v)), [type("Count", (int,), {})(k) for k in (1, 2)]),
    "mapping proxy": (lambda x, v: x * v["k"], [types.MappingProxyType({"k": k}) for k in (1, 2)]),
    "class": (lambda x, v: v()(x), [nn.ReLU, nn.Tanh]),
    "module": (lambda x, v: v(x), [nn.LeakyReLU(0.1), nn.LeakyReLU(0.5), nn.Tanh()]),
    "callbacks": (lambda x, v: x * max(map(operator.attrgetter("scale"), v)), [[Settings(1)], [Settings(2)]]),
    "sorted": (lambda x, v: x * sorted([1, 2], key=v.apply)[0], [Settings(1), Settings(-1)]),
    "text": (lambda x, v: x * len(f"{v}"), [Settings(1), Settings(10)]),
    "strides": (lambda x, v: v.flatten() + v.is_contiguous(), [torch.randn(2, 2), torch.randn(2, 2).T]),
    "requires_grad": (lambda x, v: (v * 2).requires_grad, [torch.ones(1), torch.ones(1, requires_grad=True)]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name):
    fn, values = ARGUMENTS[name]

    def scenario(jit):
        compiled, x = jit(fn), torch.randn(3)
        return [compiled(x, value) for value in (*values, *values)]

    assert_like_eager(scenario)


def closure_cell():
    k = 1

    def change():
        nonlocal k
        k = 2.5

    return lambda x: x * k, change


def global_value():
    globals()["SCALE"] = 1
    return lambda x: x * SCALE, lambda: globals().update(SCALE=torch.tensor(2.0))


def class_attribute():
    class Base:
        scale = 1

    class Child(Base):
        pass

    child = Child()
    return lambda x: x * child.scale, lambda: setattr(Base, "scale", 2)


def method_replaced():
    class Layer(nn.Module):
        def forward(self, x):
            return x

    layer = nn.Sequential(Layer())
    return layer, lambda: setattr(Layer, "forward", lambda self, x: -x)


def forward_shadowed():
    model = nn.Sequential(nn.ReLU())
    return model, lambda: setattr(model[0], "forward", torch.tanh)


def submodule_replaced():
    model = nn.Sequential(nn.Identity(), nn.ReLU())
    return model, lambda: model.__setitem__(1, nn.Tanh())


def submodule_appended():
    model = nn.Sequential(nn.Identity())
    return model, lambda: model.append(nn.Tanh())


def bias_added():
    model = nn.Linear(3, 3, bias=False)
    return model, lambda: setattr(model, "bias", nn.Parameter(torch.ones(3)))


def hook_registered():
    model = nn.Sequential(nn.ReLU())
    return model, lambda: model[0].register_forward_hook(lambda module, args, output: output + 1)


def parametrized():
    model = nn.Sequential(nn.Linear(3, 3))
    return model, lambda: nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())


def list_changed_in_place():
    scales = [[1], [2]]
    return lambda x: x * sum(sum(scales, [])), lambda: scales[1].append(3)


def array_changed_in_place():
    array = np.ones(3, dtype=np.float32)
    return lambda x: x * float(array.sum()), lambda: array.fill(2)


def tensor_attribute():
    weight = torch.ones(3)
    return lambda x: x * getattr(weight, "scale", 1), lambda: setattr(weight, "scale", 2)


def environment():
    os.environ["THUNDER_AMP_TEST"] = "1"
    return lambda x: x * int(os.environ.get("THUNDER_AMP_TEST", 3)), lambda: os.environ.pop("THUNDER_AMP_TEST")


def context_variable():
    variable = contextvars.ContextVar("scale", default=1)
    return lambda x: x * variable.get(), lambda: variable.set(2)


def thread_local():
    local = threading.local()
    return lambda x: x * getattr(local, "scale", 1), lambda: setattr(local, "scale", 2)


def weak_reference():
    settings = Settings(1)
    reference = weakref.ref(settings)
    return lambda x: x * reference().scale, lambda: setattr(settings, "scale", 2)


def cached_singleton():
    get = functools.cache(lambda: Settings(1))
    return lambda x: x * get().scale, lambda: setattr(get(), "scale", 2)


def read_by_c_code():
    class Temperature:
        def __init__(self):
            self.kelvin = 1.0

        def __float__(self):
            return self.kelvin

    temperature = Temperature()
    return lambda x: x * math.sqrt(temperature), lambda: setattr(temperature, "kelvin", 4.0)


def dictionary_view():
    scales = {"a": 1}
    values = scales.values()
    return lambda x: x * sum(values), lambda: scales.update(b=2)


def code_reloaded():
    globals()["helper"] = lambda x: x + 1
    return lambda x: helper(x), lambda: setattr(helper, "__code__", (lambda x: x + 2).__code__)  # noqa: F821


def defaults_reassigned():
    globals()["helper"] = lambda x, k=1: x + k
    return lambda x: helper(x), lambda: setattr(helper, "__defaults__", (2,))  # noqa: F821


def identity():
    objects = [Settings(1), Settings(1)]
    return lambda x: x + (objects[0] is objects[1]), lambda: objects.__setitem__(1, objects[0])


@pytest.mark.parametrize(
    "make",
    [
        *(closure_cell, global_value, class_attribute, method_replaced, forward_shadowed, submodule_replaced),
        *(submodule_appended, bias_added, hook_registered, parametrized, list_changed_in_place, array_changed_in_place),
        *(tensor_attribute, environment, context_variable, thread_local, weak_reference, cached_singleton, identity),
        *(read_by_c_code, dictionary_view, code_reloaded, defaults_reassigned),
    ],
)
def test_state_changed_between_calls(make):
    def scenario(jit):
        fn, change = make()
        compiled, x = jit(fn), torch.randn(3) - 0.5
        before = [compiled(x), compiled(x)]
        change()
        after = compiled(x)
        assert not torch.equal(before[0], after)
        return before, after

    assert_like_eager(scenario)


@pytest.mark.parametrize("grad", [True, False])
def test_a_parameter_that_changes_its_form_between_calls(grad):
    def scenario(jit):
        weight, seen = nn.Parameter(torch.randn(3, 3)), []
        made.append(jit(lambda: (weight.clone(), weight.requires_grad, weight.stride())))
        changes = (torch.Tensor.detach, torch.Tensor.t, torch.Tensor.double, lambda x: x[:2])
        with torch.set_grad_enabled(grad):
            for change in changes:
                weight.data = change(weight.data)
                seen += [made[-1](), made[-1]()]
            weight.requires_grad_(False)
            return seen, made[-1]()

    made = []
    assert_like_eager(scenario)
    reasons = thunder_amp.explain(made[-1]).recompilations
    assert [reason.split(" of ")[0] for reason in reasons] == ["the stride", "the dtype", "the shape", "requires_grad"]


def test_what_was_not_read_or_is_equal_needs_no_new_trace():
    fn = unfused(lambda x, settings, act, log: log.append(1) or act(x * settings.scale))
    log = []
    for index in range(3):
        settings = Settings(2)
        settings.unread = index
        fn(torch.ones(2), settings, lambda y: y + 1, log)
    assert (thunder.cache_misses(fn), log) == (1, [1, 1, 1])


@pytest.mark.parametrize("read", [time.time, lambda: len(str(torch.ones(1)))], ids=["clock", "text of a tensor"])
def test_what_cannot_be_guarded_is_reported(read):
    with pytest.warns(thunder_amp.UnguardedValueWarning, match=r"test_guards.py:\d+.*cannot be guarded"):
        unfused(lambda x: x * read())(torch.ones(1))
    with pytest.raises(thunder_amp.UnsupportedError, match="cannot be guarded"):
        unfused(lambda x: x * read(), sharp_edges="error")(torch.ones(1))


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.choice([1, 2]),
        np.random.rand,
        np.random.default_rng().normal,
        iter([1, 2]).__next__,
    ],
)
def test_what_differs_at_each_call_is_refused(draw):
    with pytest.raises(thunder_amp.UnsupportedError, match=r"test_guards.py:\d+"):
        unfused(lambda x: x * draw(), fullgraph=True)(torch.ones(1))
