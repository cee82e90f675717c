"""NumPy's arrays and other buffers, which native code reads and writes unseen."""

import math
from array import array as typed_array

import numpy as np
import pytest
import torch

from tests.helpers import assert_like_eager, may_fall_back, unfused
from thunder_amp import FallbackWarning

X = torch.arange(1.0, 4.0)


def test_each_call_returns_buffers_of_its_own():
    fn = unfused(lambda: (typed_array("i", [0]), bytearray(1), np.zeros(1).view(np.recarray)))
    for _ in range(2):
        for buffer in fn():
            assert buffer[0] == 0
            buffer[0] = 1


@may_fall_back
@pytest.mark.parametrize(
    "use",
    [
        lambda array, x: torch.from_numpy(array).add_(x),
        lambda array, x: torch.from_numpy(array).data.add_(x),
        lambda array, x: torch.as_tensor(array[1:]).mul_(2),
        lambda array, x: np.add(array, 1, out=array),
        lambda array, x: np.copyto(array[:2], 7),
        lambda array, x: array.__iadd__(1),
        lambda array, x: (torch.from_numpy(own := array.copy()), own.fill(5))[0] + x,
        lambda array, x: (torch.from_numpy(own := array.copy()).add_(x), own.sum().item())[1],
    ],
)
def test_arrays_that_are_written(use):
    def scenario(jit):
        fn, array = jit(use), np.ones(3, np.float32)
        return [(np.array(fn(array, X)).tolist(), array.tolist()) for _ in range(3)]

    assert_like_eager(scenario)


def test_a_trace_keeps_no_view_of_an_array():
    fn, first = unfused(lambda array: torch.as_tensor(array) * 2), np.ones(3, np.float32)
    fn(first)
    first[:] = 5
    assert fn(np.ones(3, np.float32)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data], ids=["itself", "through .data"])
def test_an_array_is_read_after_its_tensor_is_written(alias):
    array = np.zeros(1, np.float32)
    tensor = torch.from_numpy(array)
    fn = unfused(lambda: (alias(tensor).add_(1), array.item())[1])
    with pytest.warns(FallbackWarning, match="shares its memory"):
        assert [fn(), fn()] == [1, 2]


@pytest.mark.parametrize(("step", "part"), [(1, slice(1, None)), (-1, slice(1))])
def test_an_array_is_read_after_a_tensor_in_a_part_of_it_is_written(step, part):
    array = np.zeros(2, np.float32)
    tensor, whole = torch.from_numpy(array[part]), array[::step]
    fn = unfused(lambda: (tensor.add_(1), whole.sum().item())[1])
    with pytest.warns(FallbackWarning, match="shares its memory"):
        assert [fn(), fn()] == [1, 2]


class Scaling:
    factor = 1

    @classmethod
    def __torch_function__(cls, fn, types, args, kwargs=None):
        return args[0] * cls.factor


def _holding(item):
    array = np.empty(1, object)
    array[0] = item
    return array


@may_fall_back
@pytest.mark.parametrize(
    ("make", "use", "change"),
    [
        (lambda: np.poly1d([1.0, 2.0]), lambda p: X * float(p(2.0)), lambda p: p.coeffs.fill(3)),
        (lambda: np.ma.array([1.0, 2.0], mask=[0, 0]), lambda a: X * float(a.sum()), lambda a: a.mask.put(0, True)),
        (lambda: _holding([1.0]), lambda a: X * sum(a[0]), lambda a: a[0].append(1.0)),
        (lambda: type("Own", (Scaling,), {})(), lambda s: torch.add(X, s), lambda s: setattr(type(s), "factor", 2)),
        (X.clone, lambda x: x.clone().apply_(math.sqrt), lambda x: x.add_(1)),
        (X.clone, lambda x: x.clone().map_(x, max), lambda x: x.add_(1)),
    ],
)
def test_objects_that_native_code_looks_into(make, use, change):
    def scenario(jit):
        fn, value = jit(use), make()
        return fn(value), change(value), fn(value)

    assert_like_eager(scenario)
