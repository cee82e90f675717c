"""Where a generated kernel meets one of torch's, both must agree on dtypes that the user never sees."""

import pytest
import torch.nn.functional as F

import thunder_amp
from tests.helpers import ROUNDED
from tests.operators.sample import VARIANTS, T, bf16, check, const, f32, positive
from tests.operators.sample import Sample as S


def _norms(x, weight, bias, mean, variance):
    """Their backwards read statistics, whose dtype depends on the dtypes of both the input and the weight."""
    x = F.layer_norm(x * 2, (4,), weight, bias)
    x = F.group_norm(x + 1, 2, weight, bias)
    return F.batch_norm(x * x, mean, variance, weight, bias, training=True) + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*could not compile")
@pytest.mark.parametrize("weights", [bf16, f32], ids=str)
def test_norms(weights):
    buffers = const(4, dtype=weights), positive(4, grad=False, dtype=weights)
    sample = S(_norms, T(6, 4, 4, dtype=bf16), positive(4, dtype=weights), T(4, dtype=weights), *buffers)
    assert check(sample, VARIANTS["bf16 in bf16"], "cpu", jit=thunder_amp.jit, tolerance=ROUNDED)
