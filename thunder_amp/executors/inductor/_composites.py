"""Ops that Inductor would leave to torch, or spell out slowly, in terms of those that it generates well."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thunder_amp._torch.inductor import stored
from thunder_amp.executors import _nll

aten = torch.ops.aten


def _product_as_sums(*operands: Tensor) -> Tensor:
    *bias, a, b = operands
    rows = stored(a.float(), (a.shape[1], 1))
    total = (rows.unsqueeze(1) * b.t().float()).sum(-1)
    return (total + bias[0].float() if bias else total).to(a.dtype)


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """With running statistics. As in eager's kernel, each channel gets one factor and one summand."""
    _, _, epsilon = settings
    factor = (variance.float() + epsilon).sqrt().reciprocal()
    factor = factor if weight is None else factor * weight.float()
    summand = -mean.float() * factor if bias is None else bias.float() - mean.float() * factor
    shape = [-1, *[1] * (x.ndim - 2)]
    result = x.float() * stored(factor, (1,)).view(shape) + stored(summand, (1,)).view(shape)
    return result.to(x.dtype), x.new_empty(0), x.new_empty(0)


def _safe_softmax(x: Tensor, dim: int) -> Tensor:
    """Zeros for a row that is masked altogether."""
    highest = x.amax(dim, keepdim=True)
    is_masked = highest == -math.inf
    exponentials = (x - highest.masked_fill(is_masked, 0)).exp()
    return exponentials / exponentials.sum(dim, keepdim=True).masked_fill(is_masked, 1)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product_as_sums,
    aten.addmm.default: _product_as_sums,
    aten.native_batch_norm.default: _batch_norm,
    aten._safe_softmax.default: _safe_softmax,
    aten.nll_loss_backward.default: _nll.backward,
}
