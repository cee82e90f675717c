"""Symbolic numbers behave as Python's, and lazy conjugation and negation are a part of an input."""

import math

import pytest
import thunder
import torch

import thunder_amp
from tests.helpers import assert_like_eager, assert_same, gradients, unfused

LENGTHS = (14, 16, 25, 27, 30, 35, 37, 45, 100, 110)
SYMBOLIC = [
    lambda n: round(n, -1),
    lambda n: round(n / 4),
    lambda n: int(n - n * 0.9),
    lambda n: n * 0.1 * 3 + 0.7 - n * 0.3,
    lambda n: (n + 0.1) + 0.2 - n,
    lambda n: n / 3 * 3 / 7,
    lambda n: math.ceil(n * 0.1) + math.floor(n * 0.7),
    lambda n: divmod(-n, 4),
    lambda n: (n // -3, n % -3, abs(5 - n), n**2, -(n**-0.5)),
]
FIXED = [
    lambda n: sum([n * 0.1, n * 0.2, n * 0.3]),
    lambda n: (n // 0.1, n % 0.7),
    lambda n: (n**12, 1 << n, pow(n, 5, 7)),
    lambda n: (round(n / 7, 2), n ^ 5, ~n, math.sqrt(n), n.bit_length()),
    lambda n: (math.gcd(n, 10), math.log2(n), math.prod([n, n, 0.1]), max(n, 30.0), f"{n / 3:.2f}"),
]


@pytest.mark.parametrize("fn", SYMBOLIC + FIXED)
def test_arithmetic_on_a_length(fn):
    compiled = unfused(lambda x: fn(len(x)), max_compilations=len(LENGTHS))
    for n in LENGTHS:
        assert_same(compiled(torch.ones(n)), fn(n))
    assert fn in FIXED or thunder.cache_misses(compiled) == 2


@pytest.mark.parametrize("fn", [torch.tensor, lambda n: torch.tensor([n, 1]), lambda n: torch.ones(2) * (n**4 / 1e20)])
def test_large_ints(fn):
    compiled = unfused(lambda n: fn(n))
    for n in (2, 3, 100_000, 2**32 + 1, 2**32 + 2, 2**60):
        assert torch.equal(compiled(n), fn(n))


def test_sizes_that_are_known_to_vary_need_one_trace():
    layer, marked = torch.nn.Linear(4, 2), torch.randn(3, 3, 4)
    torch._dynamo.mark_dynamic(marked, [0, 1])
    for compiled, first in ((unfused(layer, cache="symbolic values"), marked.clone()), (unfused(layer), marked)):
        for x in (first, torch.randn(5, 2, 4), torch.randn(2, 7, 4)):
            assert_same(compiled(x), layer(x))
        assert thunder.cache_misses(compiled) == 1


def test_lazily_conjugated_and_negated_inputs():
    def scenario(jit):
        z, seen = torch.randn(4, dtype=torch.cfloat, requires_grad=True), []
        complex_fn, real_fn = jit(lambda z: z.imag * 2 + (z * z.conj().exp()).real), jit(lambda x: x.exp() * 2)
        for x in (z * 1, (z * 1).conj()):
            seen += [y := complex_fn(x), gradients(y, z), real_fn(x.detach().imag)]
        return seen

    assert_like_eager(scenario)


@pytest.mark.parametrize("jit", [unfused, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_an_int_argument_takes_two_traces_whatever_its_sign(jit):
    def fn(x, step):
        return (x * step).sin() + torch.full((3,), step) * (step / 10)

    compiled, x = jit(fn), torch.randn(3)
    for step in (5, 4, 3, 1, 0, -1, -7, 9):
        assert_same(compiled(x, step), fn(x, step))
    assert thunder.cache_misses(compiled) == 2


def test_a_recompilation_names_the_old_value_and_the_new():
    compiled = unfused(lambda x, mode="a": x * 2 if len(x) > 4 else x * len(mode))
    for x, mode in ((torch.ones(2), "a"), (torch.ones(3), "a"), (torch.ones(3), "bb"), (torch.ones(7), "bb")):
        compiled(x, mode)
    compiled(torch.ones(7).double(), "bb"), compiled(torch.ones(7), mode="a")
    assert thunder_amp.explain(compiled).recompilations == [
        "the shape of x is no longer [2], but [3]",
        "mode is no longer 'a', but 'bb'",
        "the sizes no longer satisfy x.size(0) <= 4: x.size(0) is 7",
        "the dtype of x is no longer torch.float32, but torch.float64",
        "the number of arguments is no longer 2, but 1",
    ]
