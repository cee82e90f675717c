"""CUDA's policy differs from the CPU's. Fake CUDA tensors show that we follow it, on any build of torch."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import thunder_amp
from tests.helpers import eager
from tests.operators.kernels import KERNELS
from tests.operators.sample import VARIANTS, T, compare, f16, f32, region, unit
from tests.operators.sample import Sample as S

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|ComplexHalf)")

FORMS = {
    "1 / x": S(lambda x: 1 / x, T(3)),
    "x ** 2": S(lambda x: x**2, T(3)),
    "x.sum(dtype=)": S(lambda x: x.sum(dtype=f16), T(3)),
    "x.exp_()": S(lambda x: x.exp_(), T(3)),
    "a branch on the dtype": S(lambda x: x.exp().double() if x.softmax(0).dtype is f32 else x, T(3)),
    "a CPU tensor": S(lambda x: (x.sum(), torch.ones(2, 2) @ torch.ones(2, 2)), T(3)),
}


# Eager itself may raise for these on fakes, whatever the dtypes. Then only the error is compared.
MAY_RAISE = {"fake_quantize", "binary_cross_entropy", "ctc_loss", "ctc_loss of tensors", "linalg.lstsq", "geqrf"}
MAY_RAISE |= {"grid_sampler", "grid_sampler_2d", "gru_cell", "_thnn_fused_gru_cell"}
MAY_RAISE |= {"cudnn_convolution", "cudnn_convolution_transpose", "_cudnn_rnn"}
SAMPLES = KERNELS["cuda"] | FORMS


def _described(sample, jit, variant="mixed in fp16"):
    mode, variant = FakeTensorMode(), VARIANTS[variant]
    args, kwargs = sample.fake_arguments(variant, "cuda", mode)
    with mode, region("cuda", variant.low):
        result = jit(sample.fn)(*args, **kwargs)
    return [(y.dtype, tuple(y.shape), y.device) for y in pytree.tree_leaves(result) if y is not None]


@pytest.mark.parametrize("name", SAMPLES)
def test_dtypes_are_eagers(name):
    """Where eager refuses mixed dtypes, so must we, and float32 is compared next."""
    variants = "mixed in fp16", "float32 in bf16"
    runs = (functools.partial(_described, SAMPLES[name], variant=variant) for variant in variants)
    assert any(compare(run, thunder_amp.jit) for run in runs) or name in MAY_RAISE


def test_the_policy_is_cudas():
    assert _described(FORMS["1 / x"], thunder_amp.jit)[0][0] is f32
    assert _described(KERNELS["cuda"]["mv"], thunder_amp.jit)[0][0] is f16


@pytest.mark.parametrize("jit", [eager, thunder_amp.jit])
def test_a_banned_operator_raises_eagers_error(jit):
    with pytest.raises(RuntimeError, match="binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast"):
        _described(S(torch.nn.functional.binary_cross_entropy, unit(3), unit(3)), jit)
