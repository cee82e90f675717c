"""Which ops Inductor computes as eager does."""

import itertools
import operator
from typing import Any

import torch

from thunder_amp._cpu import LEAST_WORK, has_native_products
from thunder_amp._fusion import FUSIBLE, PRODUCTS
from thunder_amp._ir import leaves
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp.executors import _nll
from thunder_amp.executors.inductor._generated import generates

aten = torch.ops.aten

# The pointwise ops that tests/operators/test_sweep.py finds right at tiny, huge and special values. Among those that
# it does not: remainders, rounded divisions, `lerp`, `logit`, `asinh`, `acosh` and `erfinv`.
_POINTWISE_NAMES = """
    add sub rsub mul div neg abs sign sgn reciprocal addcmul addcdiv pow sqrt rsqrt hypot
    exp exp2 expm1 log log2 log10 log1p logaddexp xlogy erf erfc lgamma
    sin cos tan asin acos atan atan2 sinh cosh tanh atanh deg2rad rad2deg
    ceil floor round trunc frac clamp clamp_min clamp_max maximum minimum fmax fmin nan_to_num
    eq ne lt le gt ge isnan isinf isneginf isposinf logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__ __rshift__
    relu leaky_relu elu celu hardtanh hardsigmoid hardswish sigmoid silu gelu mish softplus threshold
    leaky_relu_backward sigmoid_backward silu_backward gelu_backward tanh_backward threshold_backward
    where masked_fill native_dropout_backward
"""
POINTWISE = {getattr(aten, name) for name in _POINTWISE_NAMES.split()}
_RESHAPES = {aten.view, aten.reshape, aten._unsafe_view}
_LAYER_NORM = {aten.native_layer_norm, aten.native_layer_norm_backward}
_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}

_MOST_ROWS = 4


def _is_faster_generated(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A few rows times a weight, as in decoding. A plain loop reads a large one as fast as memory gives it, and is
    done with a small one before a library call has begun."""
    if a.device.type != "cpu" or a.dtype not in (torch.bfloat16, torch.float16):
        return False
    is_small = len(a) * b.numel() < LEAST_WORK
    return len(a) <= _MOST_ROWS and b.stride(0) == 1 and (is_small or not has_native_products(a.dtype))


def _is_wrong_with_these_numbers(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op in (aten.add.Scalar, aten.sub.Scalar, aten.rsub.Scalar):
        return len(args) > 2  # an alpha
    if op is aten.threshold_backward.default:
        return bool(args[2] != 0)  # Inductor rounds the threshold to the input's dtype
    return op is aten.round.decimals or kwargs.get("rounding_mode") is not None


def _regroups(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether a view cuts its input's rows at new places, as the shift of relative attention does.

    A kernel would divide for each element, and with sizes that vary it takes minutes to compile.
    """
    old, new = ({1, *itertools.accumulate(x.shape, operator.mul)} for x in (before, after))
    # Between two cuts that both shapes have, a plain split or merge has cuts of only one of them.
    dropped, added = old - new, new - old
    neighbours = itertools.pairwise(sorted(old | new))
    return any(not dropped.isdisjoint(pair) and not added.isdisjoint(pair) for pair in neighbours)


def supports(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    dtypes = {x.dtype for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
    named = {x for x in leaves((args, kwargs)) if isinstance(x, torch.dtype)}
    if op is aten._to_copy.default and dtypes == {torch.uint8} and args[0].is_cpu:  # a dropout mask
        return kwargs.keys() == {"dtype"} and named <= _DTYPES and kwargs["dtype"].is_floating_point
    if not (dtypes | named) <= _DTYPES or op is aten.view.dtype or any(isinstance(x, complex) for x in leaves(args)):
        return False
    if _is_wrong_with_these_numbers(op, args, kwargs):
        return False
    if op.overloadpacket in _LAYER_NORM and args[0].is_cpu and len(dtypes) > 1:
        return False  # the decomposition rounds the statistics to the input's dtype, and torch's kernel does not
    if op.overloadpacket in _RESHAPES and args[0].is_cpu:
        return not _regroups(args[0], op(*args, **kwargs))
    if op in PRODUCTS:
        return not kwargs and len(dtypes) == 1 and _is_faster_generated(*args[-2:])
    if op is aten.native_batch_norm.default:  # with its running statistics
        x, training = args[0], args[5]
        return not training and x.is_cpu and x.dtype is not torch.float64
    if op is aten.max_pool2d.default:  # with its indices, torch's kernel is the faster
        return bool(args[0].is_cpu and args[0].is_floating_point())
    if op is aten._safe_softmax.default:
        return len(args) == 2 and not kwargs and args[0].dtype is torch.float32
    if op is aten.nll_loss_backward.default:  # on CUDA torch takes two launches for it
        _, x, _, class_weights, *_ = args
        return x.is_cuda and _nll.is_plain(x, class_weights)
    if op.overloadpacket in FUSIBLE:
        return True
    return op.overloadpacket in POINTWISE and generates(op)
