"""The lines of a fused loss that work on one number for each row. A backend fuses them, so they take few launches."""

from typing import NamedTuple

import torch

from thunder_amp._ir import Builder, Number, Value
from thunder_amp._torch.overloads import MEAN
from thunder_amp._transforms.loss import _calls

aten = torch.ops.aten


class Nll(NamedTuple):
    """The arguments of `nll_loss_forward` after the log-probabilities."""

    target: Value
    weight: Value | None
    reduction: int
    ignored: int | Number


def as_column(build: Builder, vector: Value) -> Value:
    return build.reshape(vector, (vector.meta.shape[0], 1))


def target_columns(build: Builder, target: Value, classes: int) -> Value:
    """A target that is no class matches no column."""
    return as_column(build, build.cast(build.pointwise(aten.clamp.default, target, -1, classes), torch.int32))


def as_one_class(build: Builder, nll: Nll, classes: int) -> Value:
    """Each valid target as one fixed class. Torch's kernel still ignores, or rejects, all the others."""
    is_valid = build.pointwise(aten.ge.Scalar, nll.target, 0, dtype=torch.bool)
    for compare, bound in (aten.lt.Scalar, classes), (aten.ne.Scalar, nll.ignored):
        passes = build.pointwise(compare, nll.target, bound, dtype=torch.bool)
        is_valid = build.pointwise(aten.bitwise_and.Tensor, is_valid, passes)
    if isinstance(nll.ignored, Number):  # then the kernel works out `fixed_class`
        zeros = build.pointwise(aten.zeros_like.default, nll.target)
        ignores_zero = build.pointwise(aten.eq.Scalar, zeros, nll.ignored, dtype=torch.bool)
        return build.pointwise(aten.where.self, is_valid, build.cast(ignores_zero, torch.int64), nll.target)
    fixed = _calls.fixed_class(nll.ignored)
    return build.pointwise(aten.masked_fill.Scalar, nll.target, is_valid, fixed, dtype=torch.int64)


def merged_blocks(build: Builder, highest: Value, exponentials: Value, *sums: Value) -> list[Value]:
    """The statistics of whole rows, from matrices that have a column for each block."""
    top = build.reduce(aten.amax.default, highest, 1)
    factors = build.pointwise(aten.exp.default, build.pointwise(aten.sub.Tensor, highest, top))
    rescaled = build.pointwise(aten.mul.Tensor, exponentials, factors)
    return [top, *(build.reduce(aten.sum.dim_IntList, x, 1) for x in (rescaled, *sums))]


def gradient_at_target(build: Builder, grad: Value, nll: Nll, total_weight: Value) -> Value:
    """What `nll_loss_backward` gives at each row's target, rounded as there. It is zero everywhere else."""
    if nll.reduction == MEAN:
        grad = build.pointwise(aten.div.Tensor, grad, total_weight)
    result = build.pointwise(aten.neg.default, grad)
    if nll.weight is not None:
        weights = build.value(nll.target.meta.shape, nll.weight.meta.dtype)
        build.call(_calls.weights_of, (nll.target, nll.weight), weights)
        result = build.pointwise(aten.mul.Tensor, result, weights)
    is_ignored = build.pointwise(aten.eq.Scalar, nll.target, nll.ignored, dtype=torch.bool)
    return as_column(build, build.pointwise(aten.masked_fill.Scalar, result, is_ignored, 0.0, dtype=grad.meta.dtype))
