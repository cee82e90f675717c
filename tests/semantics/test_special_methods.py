"""Classes with special methods of their own: which one Python calls, and what C code does with them."""

import dataclasses
import enum
import itertools
import math

import pytest
import torch

from tests.helpers import assert_like_eager

X = torch.arange(1.0, 4.0)


@dataclasses.dataclass
class Metric:
    value: torch.Tensor

    def __add__(self, other):
        return Metric(self.value + other.value)

    def __mul__(self, other):
        return Metric(self.value * other.value)


@pytest.mark.parametrize("total", [sum, math.prod])
def test_an_object_that_c_code_has_made_gives_real_tensors(total):
    def scenario(jit):
        fn = jit(lambda x: total([Metric(x * 2)], start=Metric(x.sin())).value)
        return fn(X), fn(X + 1)

    assert_like_eager(scenario)


@pytest.mark.parametrize("apply", [map, lambda kind, items: itertools.starmap(kind, zip(items))])
def test_a_class_that_is_mapped_is_traced(apply):
    def scenario(jit):
        settings, made = {}, []

        class Scaled:
            def __init__(self, value):
                self.value = value * settings["scale"]
                made.append(self.value)

        fn = jit(lambda x: ([item.value for item in apply(Scaled, [x])], list(apply(type, [x + 1]))))
        return [fn(X) for settings["scale"] in (2, 2, 3)], made

    assert_like_eager(scenario)


class Base:
    def __add__(self, other):
        return "add"

    def __radd__(self, other):
        return "radd"

    def __lt__(self, other):
        return "lt"

    def __gt__(self, other):
        return "gt"


class Inheriting(Base):
    pass


class Overriding(Base):
    def __radd__(self, other):
        return "own radd"


@pytest.mark.parametrize("kind", [Base, Inheriting, Overriding])
def test_a_subclass_on_the_right_of_an_operator(kind):
    def operate(left, right):
        total = left
        total += right
        return left + right, right + left, left < right, right < left, total

    assert_like_eager(lambda jit: jit(operate)(Base(), kind()))


class Tagged:
    def __repr__(self):
        return "tagged"


class Ratio(Tagged, float):
    pass


class Refusal(Tagged, Exception):
    pass


class Precision(enum.Enum):
    LOW = "low"

    def __repr__(self):
        return "tagged"


def test_repr_serves_as_text_only_where_python_takes_it():
    def spell():
        values = Tagged(), Ratio(0.5), Refusal("why"), Precision.LOW
        return [(str(value), f"{value}", repr(value)) for value in values], f"{Ratio(0.5):.2f}"

    assert_like_eager(lambda jit: jit(spell)())


def test_in_stops_at_the_item_that_it_finds():
    def search(layers):
        items = iter([1, 2, 3])
        return 2 in items, list(items), 4 in items, layers[1] in layers, layers[0] in layers[1:]

    assert_like_eager(lambda jit: jit(search)(torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Tanh()])))


@pytest.mark.parametrize("base", [list, tuple, dict])
def test_reversed_calls_getitem_only_where_python_does(base):
    class Masked(base):
        def __getitem__(self, key):
            return None

    assert_like_eager(lambda jit: jit(lambda items: list(reversed(items)))(Masked([("a", 1), ("b", 2)])))


def test_what_an_enums_property_or_a_subscript_of_a_class_reads_is_guarded():
    registry = {}

    class Size(enum.Enum):
        SMALL = "small"

        @property
        def width(self):
            return registry[self.value]

    class Meta(type):
        def __getitem__(cls, key):
            return registry[key]

    class ByMetaclass(metaclass=Meta):
        pass

    class ByClass:
        def __class_getitem__(cls, key):
            return registry[key]

    def scenario(jit):
        reads = map(jit, (lambda: Size.SMALL.width, lambda: ByMetaclass["small"], lambda: ByClass["small"]))
        return [[read() for registry["small"] in (1, 2)] for read in reads]

    assert_like_eager(scenario)
