"""The flags of torch's backends that a function sets hold for its own ops, and are left as eager leaves them."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_like_eager, gradients, unfused
from thunder_amp._torch.flags import read_flags, under_flags

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def flags_restored():
    with under_flags(read_flags()):
        yield


class FlagsOfKernels(TorchDispatchMode):
    """Not every CPU's results depend on the flags, so this notes what each kernel would find."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (aten.addmm.default, aten.convolution.default, aten.convolution_backward.default):
            flags = torch.backends.mkldnn.enabled, torch.get_float32_matmul_precision()
            self.seen.append((str(operator), *flags, torch.are_deterministic_algorithms_enabled()))
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def switched(setter, inside, outside):
    setter(inside)
    yield
    setter(outside)


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
@pytest.mark.parametrize(
    "region",
    [
        lambda: torch.backends.mkldnn.flags(enabled=False),
        lambda: switched(lambda value: setattr(torch.backends.mkldnn, "enabled", value), False, True),
        lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
        lambda: switched(torch.use_deterministic_algorithms, True, False),
    ],
)
def test_they_hold_for_the_ops_in_their_region_only(region):
    def scenario(jit):
        layers = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.Flatten(), nn.Linear(8, 8), nn.Unflatten(1, (2, 4)))

        def fn(x):
            with region():
                x = layers(x)
            return layers(x)

        compiled, x = jit(fn), torch.randn(3, 2, 4)
        compiled(x), compiled(x)
        with FlagsOfKernels() as kernels:
            y = compiled(x)
            return y, gradients(y, *layers.parameters()), kernels.seen

    assert_like_eager(scenario)


def test_a_recurrent_layer_runs_under_them():
    lstm, x = nn.LSTM(16, 16), torch.randn(9, 4, 16)

    def fn(x):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return lstm(x)[0]

    assert torch.equal(unfused(fn)(x), fn(x))


def test_a_flag_that_had_the_same_value_while_tracing():
    def fn(x):
        torch.set_float32_matmul_precision("highest")
        return torch.addmm(x, x, x)

    compiled, x = unfused(fn), torch.ones(2, 2)
    compiled(x), compiled(x)
    torch.set_float32_matmul_precision("medium")
    compiled(x)
    torch.set_float32_matmul_precision("medium")
    with FlagsOfKernels() as kernels:
        compiled(x)
    assert [precision for _, _, precision, _ in kernels.seen] == ["highest"]


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (torch.autograd.set_detect_anomaly, torch.is_anomaly_enabled),
        (
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp,
            torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
        ),
    ],
)
def test_one_that_is_left_set_is_set_by_each_call(write, read):
    fn = unfused(lambda: write(True) and None)
    for _ in range(3):
        write(False)
        fn()
        assert read()
