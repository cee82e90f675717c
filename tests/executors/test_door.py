"""A generated kernel reads raw memory, so it gets only tensors, numbers and threads that it was made for."""

import pytest
import thunder
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import thunder_amp
from tests.helpers import assert_like_eager, assert_same, regions
from thunder_amp._torch.dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("error:.*could not compile")


def affine(x):
    return x * 2 + 1


@pytest.fixture(scope="module")
def region():
    """One that has run its kernel, as a backward's region has when a strange cotangent first comes."""
    fn = thunder_amp.jit(affine)
    for _ in range(3):
        fn(torch.ones(16))
    (line,) = regions(thunder.last_traces(fn)[-1])
    return lambda x: line.target(x)[0]


def with_tangent(fn, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()))))


def watched(fn, x):
    class Negating(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return -op(*args, **(kwargs or {}))

    with Negating():
        return fn(x)


STRANGE_CALLS = {
    "lazy negation": lambda fn, x: fn(torch._neg_view(x)),
    "lazy zeros": lambda fn, x: fn(torch._efficientzerotensor(16)),
    "a tangent": with_tangent,
    "vmap": lambda fn, x: torch.vmap(fn)(torch.stack([x, -x])),
    "grad": lambda fn, x: torch.func.grad(lambda x: fn(x).sum())(x),
    "a subclass": lambda fn, x: fn(TwoTensor(x, -x)).b,
    "a dispatch mode": watched,
    "other strides": lambda fn, x: fn(x.repeat(2)[::2]),
    "another dtype": lambda fn, x: fn(x.double()),
}


@pytest.mark.parametrize("call", STRANGE_CALLS.values(), ids=STRANGE_CALLS)
def test_what_is_more_than_its_memory(region, call):
    x = torch.randn(16)
    assert_same(call(region, x), call(affine, x))
    assert_same(region(x), affine(x))


def test_a_conjugate_that_is_taken_inside():
    assert_like_eager(
        lambda jit: jit(lambda z: affine(z.conj().imag))(torch.randn(4, dtype=torch.cfloat)), thunder_amp.jit
    )


def test_ints_beyond_64_bits():
    def scenario(jit):
        fn, x = jit(lambda x, step: x.sin() * (step**4 / 1e20) + 1), torch.randn(16)
        return [fn(x, step) for step in (2, 3, 100_000, 4)]

    assert_like_eager(scenario, thunder_amp.jit)


def test_a_kernel_is_made_for_each_number_of_threads():
    before, x = torch.get_num_threads(), torch.ones(1 << 18)
    fn = thunder_amp.jit(lambda x: affine(x).sum())
    try:
        torch.set_num_threads(2)
        fn(x), fn(x)
        (line,) = regions(thunder.last_traces(fn)[-1])
        torch.set_num_threads(16)
        assert line.target(x)[0] == fn(x) == 3 << 18
    finally:
        torch.set_num_threads(before)
