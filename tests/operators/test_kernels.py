"""Every operator with an autocast kernel gives eager's dtypes, values and gradients, or eager's error."""

import pytest
import torch

from tests.operators.kernels import KERNELS
from tests.operators.sample import DEVICES, VARIANTS, check

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|Casting complex|ComplexHalf)")


def _never_runs(device, name):
    if name == "mkldnn_rnn_layer":
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (device, name) == ("cuda", "binary_cross_entropy")  # banned


@pytest.mark.parametrize(("device", "name"), [(device, name) for device in DEVICES for name in KERNELS[device]])
def test_operator(device, name):
    returned = {key: check(KERNELS[device][name], variant, device) for key, variant in VARIANTS.items()}
    assert any(returned.values()) != _never_runs(device, name), "a sample that eager always refuses compares nothing"
