"""Attention and its float32 products."""

import pytest
import thunder
import torch
import torch.nn.functional as F

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients
from thunder_amp._cpu import isa

ONE_ROUNDING = 2**-7


def padding(queries, keys):
    mask = torch.rand(2, 1, queries, keys) > 0.3
    mask[0, 0, 0], mask[1, ..., : keys - 1] = False, False  # a row with no key, and blocks with none
    return mask


MASKS = {
    "none": lambda queries, keys: {},
    "causal": lambda queries, keys: {"is_causal": True},
    "padding": lambda queries, keys: {"attn_mask": padding(queries, keys)},
    "bias": lambda queries, keys: {"attn_mask": torch.randn(queries, keys).bfloat16(), "scale": 0.3},
    "float32 bias": lambda queries, keys: {"attn_mask": torch.randn(1, 4, 1, keys)},
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "queries, keys, features, key_heads",
    [(1, 83, 64, 4), (67, 67, 16, 2), (130, 41, 80, 1), (600, 1061, 32, 4)],
)
def test_attention(instructions, queries, keys, features, key_heads, mask):
    torch.manual_seed(0)
    inputs = torch.randn(2, queries, 4, features).bfloat16(), torch.randn(2, 2, key_heads, keys, features).bfloat16()
    options = MASKS[mask](queries, keys)

    def attend(q, kv, **options):
        return F.scaled_dot_product_attention(q.transpose(1, 2), *kv, enable_gqa=True, **options)

    def run(fn, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        is_bias = dtype is torch.float64 and "bias" in mask
        y = fn(*leaves, **(options | {"attn_mask": options["attn_mask"].double()} if is_bias else options))
        return y, gradients(y, *leaves)

    compiled = partitioned(attend)
    (y, grads), (eagers, eager_grads) = run(compiled, torch.bfloat16), run(attend, torch.bfloat16)
    assert_same(y, eagers, ONE_ROUNDING)
    assert y.squeeze().stride() == eagers.squeeze().stride()
    # Eager rounds a gradient after each block of queries, so float64 has to say which of the two is off.
    for ours, theirs, exact in zip(grads, eager_grads, run(attend, torch.float64)[1], strict=True):
        assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm() + 1e-5  # float32 noise, where the truth is zero
    text = f"{thunder.last_traces(compiled)[-1]}{thunder.last_backward_traces(compiled)[-1]}"
    assert ("flash_attention" not in text) == isa.HAS_OWN_KERNELS


def test_attention_passes_nan_on_and_follows_changing_lengths(instructions):
    def scenario(jit):
        attend, seen = jit(F.scaled_dot_product_attention), []
        for keys in (32, 37, 49):
            q, k, v = (torch.randn(1, 4, length, 32).bfloat16() for length in (3, keys, keys))
            k[0, 1, 2, 0] = v[0, 2, 2, 5] = torch.nan
            seen.append(attend(q, k, v))
        return seen

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)


@pytest.mark.parametrize("columns", [64, 75])
def test_batches_of_small_float32_products(instructions, columns):
    made = []

    def scenario(jit):
        a, b = torch.randn(64, 37, 50, requires_grad=True), torch.randn(64, 50, columns, requires_grad=True)
        made.append(jit(torch.bmm))
        y = made[-1](a, b)
        return y, gradients(y, a, b)

    assert_like_eager(scenario, partitioned)
    assert ("small_bmm" in str(thunder.last_backward_traces(made[-1])[-1])) == isa.HAS_OWN_KERNELS


@pytest.mark.slow
def test_attention_with_dropout_is_fused_between_its_products():
    made = []

    def scenario(jit):
        qkv, mask = torch.randn(3, 2, 4, 64, 16, requires_grad=True), padding(64, 64)
        made.append(jit(lambda qkv: F.scaled_dot_product_attention(*qkv, attn_mask=mask, dropout_p=0.2)))
        with torch.autocast("cpu"):
            y = made[-1](qkv)
        return y, gradients(y, qkv)

    assert_like_eager(scenario, thunder_amp.jit, ONE_ROUNDING)
    unfused = [op.sym.name for op in thunder.last_traces(made[-1])[-1].bound_symbols if not op.sym.is_fusion]
    assert not [name for name in unfused if "softmax" in name or "where" in name]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fused_tanh_is_eagers_at_every_16_bit_value(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_same(thunder_amp.jit(lambda x: -x.tanh())(x), -x.tanh(), 0)


@pytest.mark.slow
def test_a_fused_kernel_rounds_as_eager_does_at_ties_and_subnormal_numbers():
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = (upper[:, None] + torch.tensor([0, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).view(torch.float32)
    halved = lambda x: (x.bfloat16() * 0.5, x.bfloat16().float() * 3)  # noqa: E731
    torch.testing.assert_close(thunder_amp.jit(halved)(x), halved(x), rtol=0, atol=0, equal_nan=True)
