"""Python's less common ways of reading, writing and branching, each of which once bypassed the guards."""

import contextlib
import copy
import dataclasses
import functools
import heapq
import operator
import threading
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import thunder_amp
from tests.helpers import assert_like_eager, gradients, unfused


@dataclasses.dataclass(unsafe_hash=True)
class Box:
    k: object = 1


@typing.runtime_checkable
class HasExtra(typing.Protocol):
    extra: int


def matched(value):
    match value:
        case [a, b]:
            return a + b
        case {"k": k, **rest}:
            return k, rest
        case Box(int(n)):
            return n


def family():
    class Meta(type):
        def __getattr__(cls, name):
            if name != "alias":
                raise AttributeError(name)
            return cls.k

    class Base(metaclass=Meta):
        k = 1
        field = property(lambda self: 1)

        def method(self):
            return 1

    class Middle(Base):
        pass

    class Leaf(Middle):
        def method(self):
            return super().method()

    return Leaf()


def assign(name, value, target=lambda obj: obj):
    return lambda obj: setattr(target(obj), name, value)


def append(items):
    items.append(2)


# The function, what makes its argument, and what changes that between two calls.
READS = {
    "dict display": (lambda v: {**v}, lambda: {"k": 1}, lambda v: v.update(k=2)),
    "set display": (lambda v: {*v}, lambda: [1], append),
    "str.format": (lambda v: "{0.k}".format(v), Box, assign("k", 2)),  # noqa: UP030, UP032
    "nested text": (lambda v: repr([v]), lambda: Box(Box()), assign("k", 2, lambda v: v.k)),
    "namespace": (lambda v: v == types.SimpleNamespace(k=1), lambda: types.SimpleNamespace(k=1), assign("k", 2)),
    "key": (lambda v: {Box(): 5}.get(v), Box, assign("k", 2)),
    "dir": (lambda v: "extra" in dir(v), Box, assign("extra", 2)),
    "protocol": (lambda v: isinstance(v, HasExtra), Box, assign("extra", 2)),
    "sequence pattern": (matched, lambda: [1, 2], append),
    "mapping pattern": (matched, lambda: {"k": 1}, lambda v: v.update(other=2)),
    "class pattern": (matched, Box, assign("k", 2)),
    "super": (lambda v: v.method(), family, assign("method", lambda self: 2, lambda v: type(v).__base__)),
    "hidden property": (lambda v: v.field, family, assign("field", 2, type)),
    "metaclass": (lambda v: type(v).alias, family, assign("k", 2, type)),
    "event": (lambda v: v.is_set(), threading.Event, threading.Event.set),
}


@pytest.mark.parametrize("name", READS)
def test_reads(name):
    fn, make, change = READS[name]

    def scenario(jit):
        compiled, value = jit(fn), make()
        before = compiled(value)
        change(value)
        assert (after := compiled(value)) != before
        return before, after

    assert_like_eager(scenario)


def test_a_cleared_lru_cache_is_noticed():
    def scenario(jit):
        box = Box()
        table = functools.cache(lambda n: torch.arange(n) * box.k)
        fn = jit(lambda x: x * table(3))
        before, box.k = fn(torch.ones(3)), 2
        table.cache_clear()
        return before, fn(torch.ones(3))

    assert_like_eager(scenario)


def test_a_symbolic_int_passes_for_an_int():
    def describe(n):
        return n.__class__ is int, (n > 3) is True, hasattr(n, "real")

    def spell(n):
        return "%s" % n, "{}".format(n), str({"n": n})  # noqa: UP031, UP032

    for fn in (describe, spell):
        assert_like_eager(lambda jit, fn=fn: list(map(jit(fn), range(2, 6))))


def test_writes_take_their_arguments_as_they_were(capsys):
    def write(x, items, members, heap):
        own, keys, y = [1], {len(items)}, x + 1
        items[:1] = own
        members |= keys
        print(own, y)
        own.append(2), keys.add(9), y.mul_(2)
        operator.iadd(items, [3])
        heapq.heappush(heap, -len(heap))
        return members, bytearray(1), ValueError(y)

    def scenario(jit):
        fn, state, seen = jit(write), ([], set(), []), []
        for _ in range(3):
            members, fresh, error = fn(torch.randn(2), *state)
            seen += [members is state[1], copy.deepcopy(state), error.args, bytes(fresh)]
            fresh[0] = 1
        return seen, capsys.readouterr().out

    assert_like_eager(scenario)


def test_an_exception_reaches_the_generator_that_yield_from_waits_on():
    def inner(log):
        try:
            yield
        except KeyError:
            log.append("caught")

    @contextlib.contextmanager
    def outer(log):
        yield from inner(log)

    def run():
        with outer(log := []):
            raise KeyError
        unfinished = outer.__wrapped__(log)
        next(unfinished), unfinished.close()
        return log

    assert_like_eager(lambda jit: jit(run)())


def test_torchs_settings_are_guarded_and_written():
    def swap(precision):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        return before

    def scenario(jit):
        try:
            return list(map(jit(swap), ("high", "high", "highest", "high", "highest")))
        finally:
            torch.set_float32_matmul_precision("highest")

    assert_like_eager(scenario)


def test_distributions_check_their_arguments_on_each_call():
    def score(scale):
        normal = torch.distributions.Normal(0.0, scale, validate_args=True)
        return normal.log_prob(normal.rsample())

    scale, fn = torch.ones(3, requires_grad=True), unfused(score)
    assert_like_eager(lambda jit: [y := jit(score)(scale), gradients(y, scale)])
    fn(torch.ones(3))
    with pytest.raises(ValueError, match="Expected parameter scale .* of distribution Normal"):
        fn(-torch.ones(3))


TRANSFORMS = {
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "made outside": lambda layer, x, dot=torch.vmap(torch.dot): dot(layer(x), x),  # noqa: B008
    "grad": lambda layer, x: torch.func.grad(lambda w: layer(x @ w).tanh().sum())(layer.weight),
    "per sample": lambda layer, x: torch.vmap(torch.func.grad(lambda row: layer(row).tanh().sum()))(x),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x,))[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name):
    def scenario(jit):
        layer, x = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)
        return [y := jit(TRANSFORMS[name])(layer, x), gradients(y, x, layer.weight)]

    assert_like_eager(scenario)


def test_functional_call():
    def scenario(jit):
        layer, weight = nn.Linear(2, 2), torch.randn(2, 2, requires_grad=True)
        fn = jit(lambda weight, x: torch.func.functional_call(layer, {"weight": weight}, (x,)))
        return [y := fn(weight, torch.randn(2)), gradients(y, weight, *layer.parameters()), layer.weight]

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    "fn", [lambda a: a.fill(0), lambda a: operator.setitem(a, 0, 0), lambda a: threading.Thread(target=id).start()]
)
def test_what_would_happen_only_once_is_refused(fn):
    array = np.ones(2)
    with pytest.raises(thunder_amp.UnsupportedError):
        unfused(fn, fullgraph=True)(array)
    assert array.all()


def test_weak_containers_are_reported():
    with pytest.warns(thunder_amp.UnguardedValueWarning, match="WeakKeyDictionary"):
        unfused(lambda table: len(table))(weakref.WeakKeyDictionary())
