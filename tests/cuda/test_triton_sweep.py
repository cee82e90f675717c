"""The sweep of tests/operators/test_sweep.py, on Triton's kernels."""

import pytest
import torch

from tests.cuda.support import needs_cuda, needs_triton
from tests.operators.sweep import Operands, aten
from tests.operators.test_sweep import FLOATS, OVER_ROWS, pointwise, sweep

pytestmark = [needs_cuda, needs_triton, pytest.mark.filterwarnings("error:.*could not compile")]


@pytest.mark.parametrize("dtype", [*FLOATS[:2], torch.int32], ids=str)
def test_pointwise(dtype):
    casts = {f"a.to({target})": "0" for target in (*FLOATS, torch.bool)}
    fused = sweep(pointwise(dtype) | casts, Operands.pairs(dtype), "cuda")
    assert fused >= {aten.mul, aten.eq, aten.gelu if dtype in FLOATS else aten.bitwise_and}


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_over_rows(dtype):
    calls = {code: slack for code, slack in OVER_ROWS.items() if "pool" not in code and "batch_norm" not in code}
    fused = sweep(calls, Operands.rows(dtype), "cuda")
    assert fused >= {aten.sum, aten.amax, aten._softmax, aten._log_softmax_backward_data, aten.native_layer_norm}
