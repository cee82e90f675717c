"""The lines that read a matrix of logits, be it whole or a block of its columns. A backend fuses them."""

from typing import NamedTuple

import torch

from thunder_amp._ir import Builder, Value

aten = torch.ops.aten

_LOWEST = torch.finfo(torch.float32).min
DROPPED = -2  # no column has this number, and no target: those are at least -1


class RowGradients(NamedTuple):
    """For each row, all that the gradient of its logits depends on besides themselves."""

    target: Value  # DROPPED for a row that does not reach the loss
    highest: Value
    log_sum: Value
    at_target: Value  # the gradient of the target's log-probability
    elsewhere: Value | None = None  # that of each other class, unless it is zero
    total: Value | None = None  # the sum for all classes, if they have one


class RoundingDtypes(NamedTuple):
    log_probabilities: torch.dtype
    gradient: torch.dtype
    drops_rows: bool


def statistics(build: Builder, logits: Value, columns: Value, target: Value, with_sum: bool) -> list[Value]:
    """For each row: the highest logit, the sum of exponentials below it, the target's logit, and the sum of all."""
    wide = build.cast(logits, torch.float32)
    # A block may hold nothing but classes that are masked with -inf.
    highest = build.pointwise(aten.clamp_min.default, build.reduce(aten.amax.default, wide, 1), _LOWEST)
    exponentials = build.pointwise(aten.exp.default, build.pointwise(aten.sub.Tensor, wide, highest))
    is_other = build.pointwise(aten.ne.Tensor, columns, target, dtype=torch.bool)
    only_target = build.pointwise(aten.masked_fill.Scalar, wide, is_other, 0.0, dtype=torch.float32)
    summed = [exponentials, only_target, wide] if with_sum else [exponentials, only_target]
    return [highest, *(build.reduce(aten.sum.dim_IntList, x, 1) for x in summed)]


def log_probabilities(build: Builder, wide: Value, highest: Value, log_sum: Value) -> Value:
    return build.pointwise(aten.sub.Tensor, build.pointwise(aten.sub.Tensor, wide, highest), log_sum)


def gradient(build: Builder, logits: Value, columns: Value, rows: RowGradients, rounding: RoundingDtypes) -> Value:
    """What the backward of `log_softmax` gives, rounded as there."""
    exact = log_probabilities(build, build.cast(logits, torch.float32), rows.highest, rows.log_sum)
    rounded = build.cast(build.cast(exact, rounding.log_probabilities), torch.float32)
    total = rows.at_target if rows.total is None else rows.total
    share = build.pointwise(aten.mul.Tensor, build.pointwise(aten.exp.default, rounded), total)
    is_other = build.pointwise(aten.ne.Tensor, columns, rows.target, dtype=torch.bool)
    if rows.elsewhere is None:
        incoming = build.pointwise(aten.masked_fill.Scalar, rows.at_target, is_other, 0.0, dtype=torch.float32)
    else:
        incoming = build.pointwise(aten.where.self, is_other, rows.elsewhere, rows.at_target)
    result = build.pointwise(aten.sub.Tensor, incoming, share)
    if rounding.drops_rows:  # their gradient is zero even if their logits are not finite
        is_dropped = build.pointwise(aten.eq.Scalar, rows.target, DROPPED, dtype=torch.bool)
        result = build.pointwise(aten.masked_fill.Scalar, result, is_dropped, 0.0, dtype=torch.float32)
    return build.cast(result, rounding.gradient)
