"""Random programs give eager's dtypes, values, gradients and side effects, unfused and fused.

THUNDER_AMP_PROGRAMS=5000 runs that many new programs in place of the few fixed ones.
"""

import dataclasses
import functools
import os
import random
import warnings
from unittest import mock

import pytest
import torch

import thunder_amp
from tests.backends import GraphBackend
from tests.helpers import EXACT, ROUNDED, assert_same, eager
from tests.programs import Program, generate
from tests.roundings import assert_each_element_is_near

pytestmark = [pytest.mark.filterwarnings("error:.*could not compile"), pytest.mark.usefixtures("verified_results")]

LONG_RUN = int(os.environ.get("THUNDER_AMP_PROGRAMS", "0"))
SIZES = [(3,), (3, 5, 6), (4,), (4, 4), (5,), (4, 7, 2, 9)]


def check(program, executor, tolerance=EXACT):
    want = program.run(eager)
    with warnings.catch_warnings():
        if program.has_aliases:  # the one documented fall-back that these programs can meet
            warnings.filterwarnings("ignore", ".*shares memory", thunder_amp.FallbackWarning)
        got = program.run(functools.partial(thunder_amp.jit, executors=[executor]))
    assert_each_element_is_near(got, want, lambda: program.run(eager))
    for ours, eagers in zip(got, want, strict=True):
        assert_same(ours.pop("grads"), eagers.pop("grads"), tolerance if eagers["same order"] else ROUNDED, "grads")
        assert_same(ours, eagers, tolerance)


def programs(kind, count, share=1.0, lengths=(3, 16)):
    """The same ones in each run, unless it is a long run."""
    rng = random.Random(None if LONG_RUN else kind)
    for _ in range(max(count, int(LONG_RUN * share))):
        yield generate(rng, rng.randint(*lengths), rng.choice(SIZES))


def check_each(programs, check_one):
    for program in programs:
        try:
            check_one(program)
        except Exception as error:
            raise AssertionError(repr(program)) from error


def check_unfused_and_partitioned(program):
    check(program, "torch")
    check(program, GraphBackend.name)


def test_unfused_and_partitioned():
    check_each(programs("unfused", 40), check_unfused_and_partitioned)


def test_with_every_tensor_in_the_pool_of_buffers():
    with mock.patch("thunder_amp._buffers.LEAST_BYTES", 1), mock.patch("thunder_amp._buffers.pool.LEAST_BYTES", 1):
        check_each(programs("pooled", 20), functools.partial(check, executor=GraphBackend.name))


@pytest.mark.slow
def test_fused():
    fused = functools.partial(check, executor="inductor", tolerance=ROUNDED)
    check_each(programs("fused", 16, share=0.1, lengths=(8, 12)), fused)


def _written(lines, results, argument="leaves[0] * 1", **more):
    leaves, region = ("torch.randn(n, 4)",), "'cpu', torch.bfloat16"
    return Program(leaves, (argument,), lines, results, (True,) * len(results), region, (3, 5, 6), **more)


FOUND = {
    "a padding that changes": _written(("y = F.pad(x0, (0, len(x0) % 3)) + 1",), ("y",)),
    "a detached view of a weight": _written(("v = w[None].detach()",), ("v",), "leaves[0].detach()"),
    "a saved view of a weight that changes": _written(("v = w.t()", "w.data.mul_(0.5)", "y = x0[0] * v"), ("y",)),
    "views of an input that is written into": _written(("v = x0[1:, ::2]", "v[0] = 1.5"), ("v", "x0.detach()")),
    "zeros for an unused output": dataclasses.replace(
        _written(("y, v = (x0 * 2).chunk(2, -1)",), ("y", "v")),
        with_gradient=(True, False),
    ),
    "the caller writes into the source of a saved cast": _written(
        ("h = x0 @ w", "f = h.float()", "y = f.sin() + f.cos()"), ("h", "y"), caller_writes=True
    ),
}


@pytest.mark.parametrize("program", FOUND.values(), ids=FOUND)
def test_programs_that_once_failed(program):
    check_unfused_and_partitioned(program)


def test_an_error_in_a_small_element_is_noticed():
    def run(expm1=torch.expm1):
        return expm1(torch.tensor([1e-9, 1.0]) * 1)

    assert_each_element_is_near(run(lambda x: x.double().expm1().float()), run(), run)
    with pytest.raises(AssertionError, match="tensor 0 has \\[0.0\\]"):
        assert_each_element_is_near(run(lambda x: x.exp() - 1), run(), run)
