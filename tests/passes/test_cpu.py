"""Each of the CPU's passes, called by itself on a small trace. They choose as on a CPU with AVX-512."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.passes.support import before_and_after, names
from thunder_amp._cache import CachedCasts
from thunder_amp._cpu import isa, kernels
from thunder_amp._cpu.attention import choose_attention
from thunder_amp._cpu.batch_norm import split_batch_norms
from thunder_amp._cpu.buffers import reserve_buffers, use_buffers
from thunder_amp._cpu.casting_products import cast_in_products
from thunder_amp._cpu.convolution import is_channels_last, use_channels_last
from thunder_amp._cpu.dropout import draw_masks
from thunder_amp._cpu.embedding import add_embedding_rows
from thunder_amp._cpu.filters import arrange_filters
from thunder_amp._cpu.padding import fold_padding
from thunder_amp._cpu.pixels import multiply_pixels, normalize_in_products
from thunder_amp._cpu.products import arrange_weights, choose_products, widen_in_products
from thunder_amp._cpu.unread_results import drop_unread_results

IMAGES = torch.ones(4, 64, 32, 32)


@pytest.fixture(autouse=True)
def with_avx512(monkeypatch):
    """No kernel runs here."""
    monkeypatch.setattr(isa, "HAS_OWN_KERNELS", True)
    monkeypatch.setattr(isa, "WIDENS", False)
    monkeypatch.setattr(kernels, "has_native_products", lambda dtype: True)


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def layouts(pair):
    (look_up,) = [op.target for op in pair.forward.ops if isinstance(op.target, CachedCasts)]
    return [request.layout and request.layout.name for request in look_up.requests]


def test_a_large_mask_is_drawn_in_bytes():
    before, after = before_and_after(draw_masks, lambda x: F.dropout(x), torch.ones(1 << 15), on_both=True)
    assert "bernoulli__float" in names(before.forward)
    (mask,) = [op.output for op in after.forward.ops if "bernoulli" in op.sym.name]
    assert mask.meta.dtype is torch.uint8


def test_a_tied_embedding_has_no_dense_gradient_of_its_own():
    table = nn.Embedding(1024, 64)
    before, after = before_and_after(
        add_embedding_rows, lambda ids: F.linear(table(ids), table.weight), torch.arange(3), on_both=True
    )
    assert "embedding_dense_backward" in names(before.backward)
    assert [name for name in names(after.backward) if name.endswith(("backward", "gradient"))] == ["tied_gradient"]


def test_a_small_batch_takes_its_casts_into_its_products():
    layer, x = nn.Linear(256, 256, bias=False), torch.ones(8, 256).bfloat16()
    _, after = before_and_after(widen_in_products, layer, x, on_both=True)
    assert names(after.backward) == ["widened_weight_gradient"]
    _, after = before_and_after(cast_in_products, layer, x)
    assert names(after.forward) == ["weight_cache0", "casting_linear"]


def test_images_are_channels_last_inside_and_eagers_outside():
    _, after = before_and_after(use_channels_last, frozen(nn.Conv2d(64, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), IMAGES)
    inside = [op.output for op in after.forward.ops if op.sym.name in ("convolution", "relu")]
    assert len(inside) == 3 and all(map(is_channels_last, inside))
    assert after.forward.results[0][0].meta.contiguous


def test_which_convolutions_become_products():
    model = frozen(nn.Conv2d(64, 64, 1), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3, groups=2), nn.Conv2d(64, 8, 3))
    _, after = before_and_after(multiply_pixels, model, IMAGES, on_both=True)
    convolutions = [name for name in names(after.forward) if name.startswith("convolution")]
    assert convolutions == ["convolution_as_product"] * 2 + ["convolution"] * 2


def test_large_products_store_their_gradients_in_float32():
    layer, x = nn.Linear(256, 256, bias=False), torch.ones(128, 256).bfloat16()
    _, after = before_and_after(widen_in_products, layer, x, on_both=True)
    assert names(after.backward) == ["large_mm_to_float32"]
    before, after = before_and_after(widen_in_products, nn.Conv2d(64, 64, 1, bias=False), IMAGES, on_both=True)
    assert any(op.is_cast for op in before.backward.ops) and not any(op.is_cast for op in after.backward.ops)


def test_a_batch_norm_in_training_is_split_into_its_statistics_and_pointwise_ops():
    model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64))
    before, after = before_and_after(split_batch_norms, model, IMAGES, on_both=True)
    assert "native_batch_norm" in names(before.forward) and "native_batch_norm" not in names(after.forward)
    assert {"batch_statistics", "mul_Tensor"} <= set(names(after.forward))
    assert "batch_norm_backward" in names(after.backward)


def test_unread_indices_of_a_pooling_are_dropped():
    before, after = before_and_after(drop_unread_results, nn.MaxPool2d(2), IMAGES)
    assert (names(before.forward), names(after.forward)) == (["max_pool2d_with_indices"], ["max_pool2d"])


@pytest.mark.parametrize("clamp", [nn.ReLU(), nn.ReLU6()])
def test_a_product_takes_its_norm_and_its_clamp(clamp):
    _, after = before_and_after(normalize_in_products, frozen(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), clamp), IMAGES)
    assert "convolution_and_norm" in names(after.forward)
    assert {"native_batch_norm", "relu", "hardtanh"}.isdisjoint(names(after.forward))


def test_a_convolution_takes_over_the_padding_of_its_image():
    model = frozen(nn.ZeroPad2d((2, 2, 1, 1)), nn.Conv2d(64, 8, 3, padding=1))
    before, after = before_and_after(fold_padding, model, IMAGES.bfloat16())
    assert "constant_pad_nd" in names(before.forward) and "constant_pad_nd" not in names(after.forward)
    assert [op.args[4] for op in after.forward.ops if op.sym.name == "convolution"] == [[2, 3]]


@pytest.mark.parametrize(
    "widens, rows, layout", [(False, 1, "row-major"), (False, 128, "packed"), (True, 128, "row-major")]
)
def test_the_layout_of_a_weight_suits_its_kernel(monkeypatch, widens, rows, layout):
    monkeypatch.setattr(isa, "WIDENS", widens)
    _, after = before_and_after(arrange_weights, frozen(nn.Linear(256, 256, bias=False)), torch.ones(rows, 256))
    assert layouts(after) == [layout]


@pytest.mark.parametrize("groups, layout", [(2, "packed"), (1, "channels-last")])
def test_the_layout_of_filters_suits_their_kernel(groups, layout):
    _, after = before_and_after(arrange_filters, frozen(nn.Conv2d(64, 64, 3, groups=groups, bias=False)), IMAGES)
    assert layouts(after)[0].startswith(layout)


@pytest.mark.parametrize("size, is_large", [(8, False), (1024, True)])
def test_only_large_tensors_lie_in_buffers(size, is_large):
    x = torch.ones(size, size)
    _, after = before_and_after(reserve_buffers, lambda x: x.sin(), x)
    assert ("reserve_buffers" in names(after.forward)) == is_large
    _, after = before_and_after(use_buffers, lambda x: x.sin(), x)
    assert ("out" in after.ops[-1].kwargs) == is_large


@pytest.mark.parametrize("native, kernel", [(True, "large_mm"), (False, "widened_mm")])
def test_the_kernel_of_a_large_product(monkeypatch, native, kernel):
    monkeypatch.setattr(kernels, "has_native_products", lambda dtype: native)
    _, after = before_and_after(choose_products, lambda x: x @ x, torch.ones(1024, 1024).bfloat16())
    assert names(after)[-1] == kernel


@pytest.mark.parametrize("features, is_ours", [(32, True), (24, False)])
def test_attention_gets_our_kernel_if_its_features_fill_vectors(features, is_ours):
    x = torch.ones(1, 2, 16, features).bfloat16()
    _, after = before_and_after(choose_attention, lambda x: F.scaled_dot_product_attention(x, x, x), x)
    assert (names(after) == ["attention"]) == is_ours
