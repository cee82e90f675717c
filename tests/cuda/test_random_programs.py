"""The random programs of tests/test_random_programs.py, on the CPU and CUDA at once, with each executor."""

import random

import pytest

from tests.cuda.support import EXECUTORS, needs_cuda
from tests.helpers import ROUNDED
from tests.programs import generate
from tests.test_random_programs import check

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error:.*could not compile")]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("seed", range(12))
def test_fused(seed, executor):
    check(generate(random.Random(seed), 14, (3, 5, 6) if seed % 4 == 0 else (4,)), executor, ROUNDED)
