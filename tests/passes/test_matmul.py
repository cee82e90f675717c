"""Batches of products with one matrix."""

import pytest
import thunder
import torch
from torch import nn

from tests.helpers import assert_like_eager, unfused


@pytest.mark.parametrize("rows", [1, 3])
def test_the_last_position_meets_the_cached_weight_itself(rows):
    made = []

    def scenario(jit):
        head = nn.Linear(16, 40, bias=False)
        made.append(jit(lambda x: head(x.bfloat16()[:, -1:])))
        with torch.no_grad(), torch.autocast("cpu"):
            return [made[-1](torch.randn(rows, length, 16)) for length in (5, 6, 9)]

    assert_like_eager(scenario, unfused, 2**-7)
    assert "bmm" not in str(thunder.last_traces(made[-1])[-1])
