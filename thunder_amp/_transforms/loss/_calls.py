"""The steps of a fused loss that run as they are, on any device: those that index, and torch's own check and sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_amp._torch.overloads import MEAN, SUM

aten = torch.ops.aten


def chosen_rows(shape: Sequence[int], steps: Sequence[Sequence[Any]], device: torch.device) -> Tensor:
    """The numbers of the logits' rows that reach the loss. A step is an ATen op's name and its arguments."""
    rows = torch.arange(torch.Size(shape).numel(), device=device).view(*shape, 1)
    for name, *arguments in steps:
        rows = getattr(aten, name)(rows, *arguments)
    return rows.reshape(-1).contiguous()


def spread(values: Tensor, rows: Tensor, count: int, fill: int) -> Tensor:
    """From the rows of the loss to the rows of the logits."""
    return values.new_full((count, 1), fill).index_copy_(0, rows, values)


def class_numbers(classes: int, device: torch.device) -> Tensor:
    return torch.arange(classes, dtype=torch.int32, device=device)


def fixed_class(ignored: int) -> int:
    """The lowest class that is not the ignored one."""
    return int(ignored == 0)


def weights_of(target: Tensor, weight: Tensor) -> Tensor:
    return weight[target.clamp(0, len(weight) - 1)]


def nll_of_picked(
    picked: Tensor, as_one_class: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """`nll_loss_forward`, given only each row's log-probability of its target."""

    def reduce(column: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
        values = column.expand(-1, fixed_class(ignored) + 1)
        result: tuple[Tensor, Tensor] = aten.nll_loss_forward(values, as_one_class, None, reduction, ignored)
        return result

    if weight is None:
        return reduce(picked, reduction)
    weights = weights_of(target, weight).unsqueeze(1)
    loss = reduce(picked * weights, SUM if reduction == MEAN else reduction)[0]
    total = -reduce(weights, SUM)[0]
    return loss / total if reduction == MEAN else loss, total


def total_weight(
    as_one_class: Tensor, dtype: torch.dtype, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    """The second result of `nll_loss_forward`, which does not depend on the log-probabilities."""
    picked = target.new_zeros((len(target), 1), dtype=dtype)
    return nll_of_picked(picked, as_one_class, target, weight, reduction, ignored)[1]


def first_column(rows: Tensor) -> Tensor:
    return rows[..., 0].reshape(-1, 1).clone(memory_format=torch.contiguous_format)
