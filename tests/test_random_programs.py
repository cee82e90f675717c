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
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import thunder_amp
from tests.backends import GraphBackend
from tests.helpers import EXACT, ROUNDED, assert_same, eager
from tests.programs import Program, generate
from tests.roundings import assert_each_element_is_near

pytestmark = pytest.mark.filterwarnings("error:.*could not compile")

LONG_RUN = int(os.environ.get("THUNDER_AMP_PROGRAMS", "0"))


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


def programs(count, share=1.0, lengths=(3, 16)):
    def decorate(test):
        sizes = st.sampled_from([(3,), (3, 5, 6), (4,), (4, 4), (5,), (4, 7, 2, 9)])
        strategy = st.builds(generate, st.builds(random.Random, st.integers(0, 2**32)), st.integers(*lengths), sizes)
        return settings(
            max_examples=max(count, int(LONG_RUN * share)),
            derandomize=not LONG_RUN,
            database=None,
            deadline=None,
            phases=[Phase.generate],  # a smaller seed makes no smaller program
            suppress_health_check=list(HealthCheck),
        )(given(program=strategy)(test))

    return decorate


def check_unfused_and_partitioned(program):
    check(program, "torch")
    check(program, GraphBackend.name)


@programs(40)
def test_unfused_and_partitioned(program):
    check_unfused_and_partitioned(program)


@programs(20)
def test_with_every_tensor_in_the_pool_of_buffers(program):
    with mock.patch("thunder_amp._buffers.LEAST_BYTES", 1), mock.patch("thunder_amp._buffers.pool.LEAST_BYTES", 1):
        check(program, GraphBackend.name)


@pytest.mark.slow
@programs(16, share=0.1, lengths=(8, 12))
def test_fused(program):
    check(program, "inductor", ROUNDED)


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
