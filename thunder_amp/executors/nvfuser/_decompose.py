"""Torch's decompositions, with our own where torch's end in an operator that nvFuser cannot fuse.

They compute a low-precision operator in float32 and round its result once, as eager's kernels do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thunder_amp._torch.decompositions import decomposition_table
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp.executors import _nll
from thunder_amp.executors.nvfuser._prims import Unsupported

aten, prims = torch.ops.aten, torch.ops.prims


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return _OURS.get(op) or decomposition_table.get(op)


def _to_copy(
    x: Tensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **layout: Any
) -> Tensor:
    if device not in (None, x.device):
        raise Unsupported("a copy to another device")
    return x.clone() if dtype in (None, x.dtype) else prims.convert_element_type(x, dtype)


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)  # 0 for NaN, as in eager


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    start = index if index >= 0 else index + x.shape[dim]
    return aten.slice(x, dim, start, start + 1).squeeze(dim)


def _split_with_sizes(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


def _slice_backward(grad: Tensor, shape: list[int], dim: int, start: int, end: int, step: int) -> Tensor:
    if step != 1:
        raise Unsupported("a slice with a step")
    before = start if start >= 0 else max(start + shape[dim], 0)
    later_dims = grad.ndim - 1 - dim % grad.ndim
    return aten.constant_pad_nd(grad, [0, 0] * later_dims + [before, shape[dim] - before - grad.shape[dim]])


def _select_backward(grad: Tensor, shape: list[int], dim: int, index: int) -> Tensor:
    return _slice_backward(grad.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _nll_loss(x: Tensor, target: Tensor, weight: Any, *settings: Any) -> tuple[Tensor, ...]:
    _require_plain(x, weight)
    return _nll.forward(x, target, weight, *settings)


def _nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Tensor:
    _require_plain(x, weight)
    return _nll.backward(grad, x, target, weight, *rest)


def _require_plain(x: Tensor, weight: Tensor | None) -> None:
    if not _nll.is_plain(x, weight):
        raise Unsupported("a loss with class weights, or without a batch")


_OURS: dict[OpOverload, Callable[..., Any]] = {
    aten._to_copy.default: _to_copy,
    prims.sign.default: _sign,
    aten.select.int: _select,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
}
