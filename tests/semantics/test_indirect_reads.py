"""What the function reads by way of a built-in, a copy, a class or a descriptor is guarded too."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import os
import typing

import numpy as np
import pytest
import thunder
import torch
from torch import nn

from tests.helpers import assert_like_eager, unfused


def assert_noticed(read, make, change):
    def scenario(jit):
        compiled, value = jit(lambda value: read(value)), make()
        before = [repr(compiled(value)) for _ in range(2)]
        change(value)
        assert (after := repr(compiled(value))) not in before
        return before, after

    assert_like_eager(scenario)


def sort_in_place(groups):
    lists = list(groups.values())
    lists.sort()
    return lists[0] is groups["a"]


ITEMS = {
    "from_iterable": lambda groups: list(itertools.chain.from_iterable(groups.values())),
    "any": lambda groups: any(groups[key] for key in "a"),
    "all": lambda groups: all(groups.values()),
    "filter": lambda groups: len(list(filter(None, groups.values()))),
    "takewhile": lambda groups: list(itertools.takewhile(lambda key: groups[key], "ab")),
    "starmap": lambda groups: list(itertools.starmap(lambda *args: len(args), groups.values())),
    "sorted": lambda groups: sorted(groups.values())[0] is groups["a"],
    "sort": sort_in_place,
    "key": lambda groups: max("ab", key=lambda key: groups[key]),
    "groupby": lambda groups: len(list(itertools.groupby(groups[key] for key in "ac"))),
    "accumulate": lambda groups: list(itertools.accumulate(groups.values()))[-1],
    "view": lambda groups: str(groups.values()),
}


@pytest.mark.parametrize("read", ITEMS.values(), ids=ITEMS)
def test_the_items_that_a_built_in_takes_from_an_iterator(read):
    assert_noticed(read, lambda: {"a": [], "b": [1], "c": [2]}, lambda groups: groups["a"].append(2))


def test_a_product_of_arrays():
    assert_noticed(lambda v: math.prod(v.values()), lambda: {"a": np.ones(1)}, lambda v: v["a"].fill(2))


@pytest.mark.parametrize(
    "read",
    [any, lambda stages: len(list(itertools.chain.from_iterable(stages))), lambda stages: operator.not_(stages[0])],
)
def test_nested_lists_of_modules(read):
    assert_noticed(read, lambda: nn.ModuleList([nn.ModuleList()]), lambda stages: stages[0].append(nn.ReLU()))


def test_sorting_a_dicts_items_guards_nothing_inside_its_values():
    fn, logs = unfused(lambda logs: [log.append(name) for name, log in sorted(logs.items())]), {"b": [], "a": []}
    for _ in range(3):
        fn(logs)
    assert (thunder.cache_misses(fn), logs["a"]) == (1, ["a"] * 3)


@pytest.mark.parametrize(
    "collect", [dict.fromkeys, lambda v: dict(zip(v, "ab", strict=True)), lambda v: set().union(v)]
)
def test_keys_that_become_one(collect):
    assert_noticed(lambda v: len(collect(v)), lambda: [nn.ReLU(), nn.ReLU()], lambda v: v.__setitem__(1, v[0]))


class Config(dict):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    k: int = 1


class OwnState:
    def __init__(self):
        self.items = [1]

    def __getstate__(self):
        return {"k": self.items[0]}


@pytest.mark.parametrize("kind", [Config, collections.OrderedDict, collections.Counter, set])
def test_a_copy_of_a_container(kind):
    assert_noticed(lambda v: len(copy.deepcopy(v)), kind, lambda v: v.update({"k": 1}))


@pytest.mark.parametrize(
    ("kind", "change"), [(Slotted, lambda v: setattr(v, "k", 2)), (OwnState, lambda v: v.items.insert(0, 2))]
)
def test_a_copy_of_an_object(kind, change):
    assert_noticed(lambda v: copy.copy(v).k, kind, change)


def singleton():
    class Singleton(type):
        instances = {}

        def __call__(cls):
            if cls not in cls.instances:
                cls.instances[cls] = super().__call__()
            return cls.instances[cls]

    class Settings(metaclass=Singleton):
        def __init__(self):
            self.k = 1

    return Settings


def with_property():
    class Own(property):
        pass

    class Layer(nn.Module):
        k = 1
        own, plain = Own(lambda self: self.k), property(lambda self: self.k)

        def method(self):
            pass

        method.k = 1

    return Layer()


def member():
    return enum.Enum("Preset", {"SMALL": {"k": 1}}).SMALL


def parameter():
    return type("Scaled", (nn.Parameter,), {"k": 1})(torch.ones(1))


def set_k(target=lambda v: v):
    return lambda v: setattr(target(v), "k", 2)


def variable():
    return contextvars.ContextVar("variable", default=[])  # noqa: B039


def dispatcher():
    fn = functools.singledispatch(str)
    fn(1)  # it keeps its choice in a weak dictionary
    return fn


def generic():
    class Box(typing.Generic[typing.AnyStr]):
        k = 1

        def __init__(self):
            self.own = self.k

    return Box


def logger():
    logging.getLogger("thunder_amp_tests.level").setLevel(logging.INFO)
    return "thunder_amp_tests.level"


# The function, what makes its argument, and what changes that between two calls.
ATTRIBUTES = {
    "singleton": (lambda v: v().k, singleton, set_k(lambda v: v())),
    "hidden by the class": (lambda v: len(v.instances), singleton, lambda v: setattr(v, "instances", "ab")),
    "vars of a class": (lambda v: vars(v).get("k"), singleton, set_k()),
    "dir of a class": (lambda v: "k" in dir(v), singleton, set_k()),
    "subclasses": (lambda v: len(v.__subclasses__()), singleton, lambda v: setattr(v, "child", type("C", (v,), {}))),
    "generic class": (lambda v: v[str]().own, generic, set_k()),
    "subclass of property": (lambda v: v.own, with_property, set_k()),
    "property by hand": (lambda v: type(v).plain.__get__(v), with_property, set_k()),
    "of a method": (lambda v: v.method.k, with_property, set_k(lambda v: type(v).method)),
    "value of a member": (lambda v: v.value["k"], member, lambda v: v.value.update(k=2)),
    "of a member": (lambda v: getattr(v, "k", 1), member, set_k()),
    "of a parameter's class": (lambda v: v.k, parameter, set_k()),
    "vars of a tensor": (lambda v: vars(v).get("k"), parameter, set_k()),
    "default": (lambda v: len(v.get()), variable, lambda v: v.get().append(1)),
    "logger": (lambda v: logging.getLogger(v).level, logger, lambda v: logging.getLogger(v).setLevel(logging.ERROR)),
    "singledispatch": (lambda v: v(1), dispatcher, lambda v: v.register(int, float)),
}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes(name):
    assert_noticed(*ATTRIBUTES[name])


def test_the_setter_of_a_property_that_is_called_by_hand():
    class Counter:
        calls = 0
        count = property(None, lambda self, value: setattr(self, "calls", value))

    fn, counter = unfused(lambda counter: Counter.count.__set__(counter, 5)), Counter()
    for counter.calls in (0, 0):
        fn(counter)
        assert counter.calls == 5


def test_a_name_that_is_the_member_of_an_enum(monkeypatch):
    name = enum.Enum("Name", {"K": "k"}, type=str).K
    monkeypatch.setenv("k", "a")

    def read(obj):
        setattr(obj, name, getattr(obj, name) * 2)
        return obj.k, os.getenv(name)

    assert_like_eager(lambda jit: jit(read)(with_property()))
