"""What a fused loss does with one number for each row. These run as they are, on any device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_amp._transforms.loss._softmax import DROPPED

aten = torch.ops.aten

_NONE, _MEAN, _SUM = 0, 1, 2


def chosen_rows(shape: Sequence[int], steps: Sequence[Sequence[Any]], device: torch.device) -> Tensor:
    """The numbers of the logits' rows that reach the loss. A step is an ATen op's name and its arguments."""
    rows = torch.arange(torch.Size(shape).numel(), device=device).view(*shape, 1)
    for name, *arguments in steps:
        rows = getattr(aten, name)(rows, *arguments)
    return rows.reshape(-1)


def _spread(values: Tensor, rows: Tensor | None, count: int, fill: int) -> Tensor:
    """From the rows of the loss to the rows of the logits."""
    return values if rows is None else values.new_full((count, 1), fill).index_copy_(0, rows, values)


def _chosen(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)


def class_numbers(classes: int, device: torch.device) -> Tensor:
    return torch.arange(classes, dtype=torch.int32, device=device)


def target_columns(target: Tensor, classes: int, rows: Tensor | None, count: int) -> Tensor:
    return _spread(target.clamp(-1, classes).int().unsqueeze(1), rows, count, DROPPED)


def picked_log_probabilities(
    highest: Tensor, exponentials: Tensor, picked: Tensor, rows: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The logarithm of each row's sum of exponentials, and the log-probability of each target."""
    log_sum = exponentials.log()
    return log_sum, _chosen(picked - highest - log_sum, rows).to(dtype)


def summed_log_probabilities(
    highest: Tensor,
    log_sum: Tensor,
    total: Tensor,
    rows: Tensor | None,
    classes: int,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    return _chosen(total - classes * highest - classes * log_sum, rows).to(dtype).reshape(shape)


def row_gradients(
    at_target: Tensor, elsewhere: Tensor | None, classes: int, rows: Tensor | None, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of a row's log-probabilities, in float32: its target's, each other class's, and their sum."""
    at_target = _spread(at_target.to(torch.float32, copy=True), rows, count, 0)
    if elsewhere is None:
        return at_target, torch.zeros_like(at_target), at_target.clone()
    elsewhere = _spread(elsewhere.to(torch.float32, copy=True), rows, count, 0)
    return at_target, elsewhere, at_target + (classes - 1) * elsewhere


def _as_two_classes(target: Tensor, classes: int, ignored: int) -> tuple[Tensor, int]:
    """Each valid target as one fixed class. Torch's kernel still ignores, or rejects, all the others."""
    column = int(ignored == 0)
    return torch.where((target >= 0) & (target < classes) & (target != ignored), column, target), column


def _weights_of(target: Tensor, weight: Tensor) -> Tensor:
    return weight[target.clamp(0, len(weight) - 1)].unsqueeze(1)


def nll_of_picked(
    picked: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, classes: int
) -> tuple[Tensor, Tensor]:
    """`nll_loss_forward`, given only each row's log-probability of its target."""
    narrow, _ = _as_two_classes(target, classes, ignored)

    def reduce(values: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
        result: tuple[Tensor, Tensor] = aten.nll_loss_forward(values.expand(-1, 2), narrow, None, reduction, ignored)
        return result

    if weight is None:
        return reduce(picked, reduction)
    weights = _weights_of(target, weight)
    loss, total = reduce(picked * weights, _NONE if reduction == _NONE else _SUM)[0], -reduce(weights, _SUM)[0]
    return loss / total if reduction == _MEAN else loss, total


def nll_gradient_of_picked(
    grad: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor, classes: int
) -> Tensor:
    """`nll_loss_backward` at each row's target. It is zero everywhere else."""
    narrow, column = _as_two_classes(target, classes, ignored)
    both = aten.nll_loss_backward(grad, grad.new_empty(len(target), 2), narrow, None, reduction, ignored, total)
    picked: Tensor = both.narrow(1, column, 1).contiguous()
    if weight is None:
        return picked
    return torch.where(picked == 0, picked, picked * _weights_of(target, weight))  # an ignored row stays zero


def first_column(rows: Tensor) -> Tensor:
    return rows[..., 0].reshape(-1, 1).clone(memory_format=torch.contiguous_format)
