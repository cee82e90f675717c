"""`nll_loss` by a mask of each row's class. Unlike a gather or a scatter, that fuses with the softmax beside it."""

import math

import torch
from torch import Tensor

from thunder_amp._torch.overloads import MEAN, NO_REDUCTION

aten = torch.ops.aten


def is_plain(x: Tensor, weight: Tensor | None) -> bool:
    """Whether the formulas here apply: to a batch of rows, without class weights."""
    return weight is None and x.ndim == 2


def _classes(x: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    column = target.unsqueeze(1)
    return (torch.arange(x.shape[1], device=x.device) == column) & (column != ignore_index)


def forward(x: Tensor, target: Tensor, weight: None, reduction: int, ignore_index: int) -> tuple[Tensor, ...]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    losses = -torch.where(_classes(x, target, ignore_index), wide, 0).sum(1)
    counted = target != ignore_index
    is_wrong = counted & ((target < 0) | (target >= x.shape[1]))
    aten._assert_async.msg(is_wrong.to(wide.dtype).sum() == 0, "A target of the loss is out of bounds.")
    losses = torch.where(is_wrong, math.nan, losses)  # tied to the loss, the check shares its kernel
    if reduction == NO_REDUCTION:
        return losses.to(x.dtype), x.new_full((), 0)
    count = counted.to(wide.dtype).sum()
    loss = losses.sum() / count if reduction == MEAN else losses.sum()
    return loss.to(x.dtype), count.to(x.dtype)


def backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: None, reduction: int, ignore_index: int, count: Tensor
) -> Tensor:
    """The forward has checked the targets."""
    if reduction == NO_REDUCTION:
        grad = grad.unsqueeze(1)
    elif reduction == MEAN:
        grad = grad / count
    return torch.where(_classes(x, target, ignore_index), -grad, 0)
