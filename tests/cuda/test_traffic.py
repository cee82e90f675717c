"""The bytes that kernels read and write, which is what takes a large model's time."""

import dataclasses

import pytest
import torch

from benchmarks.language_models import LLAMA_1B, Llama
from benchmarks.traffic import kernels_of_a_step
from tests.cuda import standin, traffic
from tests.cuda.support import EXECUTORS, needs_triton

pytestmark = [
    pytest.mark.skipif(not standin.is_active(), reason="needs the stand-in: on a GPU the same count takes minutes"),
    needs_triton,
    pytest.mark.filterwarnings("error:.*runs unfused"),
]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_llama_moves_no_more_than_with_torch_compile(executor):
    with torch.device("cuda"):
        model = Llama(dataclasses.replace(LLAMA_1B, layers=4))
    tokens = torch.randint(LLAMA_1B.vocabulary, (8, 1024)).cuda()
    ours, theirs = (traffic.total(kernels_of_a_step(name, model, tokens)) for name in (executor, "torch.compile"))
    assert theirs / 2 < ours <= theirs
