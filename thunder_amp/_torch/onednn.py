"""Torch's CPU kernels by their own names: oneDNN's on weights that are packed in advance, and attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ops = torch.ops.mkldnn
flash_attention = torch._scaled_dot_product_flash_attention_for_cpu


def multiplies(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return bool(_ops._is_mkldnn_bf16_supported() if dtype is torch.bfloat16 else _ops._is_mkldnn_fp16_supported())


def has_wide_vectors_only() -> bool:
    """Whether the CPU has AVX-512, and lacks the matrix unit that torch's own kernels are tuned for."""
    return torch.cpu._is_avx512_supported() and not torch.cpu._is_amx_tile_supported()


def has_bfloat16_vectors() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def pack_matrix(weight: Tensor) -> Tensor:
    packed: Tensor = _ops._reorder_linear_weight(weight.contiguous())
    return packed


def linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    # It would read a bias with gaps as if it had none.
    result: Tensor = _ops._linear_pointwise.default(
        x, packed, bias if bias is None else bias.contiguous(), "none", [], ""
    )
    return result


Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]  # padding, stride, dilation, groups


def pack_filters(weight: Tensor, geometry: Geometry, input_shape: Sequence[int]) -> Tensor:
    packed: Tensor = _ops._reorder_convolution_weight(weight.contiguous(), *geometry, input_shape)
    return packed


def convolution(x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """The result is channels-last."""
    bias = bias if bias is None else bias.contiguous()
    result: Tensor = _ops._convolution_pointwise.default(x, packed, bias, *geometry, "none", [], "")
    return result
