"""Random programs give eager's dtypes, values, gradients and side effects, unfused and fused.

THUNDER_AMP_PROGRAMS=5000 runs that many new programs in place of the few fixed ones.
"""

import functools
import os
import random

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

import thunder_amp
from tests.helpers import EXACT, ROUNDED, assert_same, eager
from tests.programs import generate
from thunder_amp.executors import _selection
from thunder_amp.executors.inductor import Inductor

pytestmark = pytest.mark.filterwarnings("error:.*could not compile")

LONG_RUN = int(os.environ.get("THUNDER_AMP_PROGRAMS", "0"))


class GraphBackend(Inductor):
    """Takes the regions that Inductor would, and runs their graphs as they are: all of fusion but the slow compiler."""

    name, prefix = "graph", "Graph"

    def unavailable(self, device_type):
        return None

    def compile(self, graph, inputs):
        return graph


def check(program, executor, tolerance=EXACT):
    want = program.run(eager)
    try:
        got = program.run(functools.partial(thunder_amp.jit, executors=[executor]))
    except thunder_amp.UnsupportedError as error:
        if "shares memory" in str(error) and any(code.startswith("x") for code in program.arguments):
            return  # the one documented refusal that these programs can meet
        raise
    assert_same(got, want, tolerance)


def programs(count, share=1):
    def decorate(test):
        sizes = st.sampled_from([(3,), (4,), (5,), (4, 4), (3, 5, 6)])
        strategy = st.builds(generate, st.builds(random.Random, st.integers(0, 2**32)), st.integers(3, 16), sizes)
        return settings(
            max_examples=max(count, int(LONG_RUN * share)),
            derandomize=not LONG_RUN,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )(given(program=strategy)(test))

    return decorate


@programs(60)
def test_unfused_and_partitioned(program):
    check(program, "torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_selection._BACKENDS, "graph", GraphBackend())
        check(program, "graph")
