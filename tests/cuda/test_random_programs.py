"""The random programs of tests/test_random_programs.py, on the CPU and CUDA at once, fused by nvFuser."""

import random

import pytest

from tests.cuda.support import needs_cuda, needs_nvfuser
from tests.helpers import ROUNDED
from tests.programs import generate
from tests.test_random_programs import check

pytestmark = [needs_cuda, needs_nvfuser, pytest.mark.filterwarnings("error:.*could not compile")]


@pytest.mark.parametrize("seed", range(12))
def test_fused(seed):
    check(generate(random.Random(seed), 14, (3, 5, 6) if seed % 4 == 0 else (4,)), "nvfuser", ROUNDED)
