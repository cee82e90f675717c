"""Where lowering ends: the operators that are one of Thunder's prims, and how their arguments map.

Thunder's prims descend from torch's, so most differ only in their namespace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.prims import PrimIDs
from torch import Tensor

from thunder_amp._torch.decompositions import canonicalize_dim
from thunder_amp._torch.dispatch import OpOverload

aten, prims = torch.ops.aten, torch.ops.prims

# The prim, its arguments and its keyword arguments.
PrimArguments = tuple[PrimIDs, tuple[Any, ...], dict[str, Any]]
# Takes the operator's result, then the operator's own arguments.
Translation = Callable[..., PrimArguments]


class Unsupported(Exception):
    """nvFuser cannot compute this as eager does."""


_SAME_ARGUMENTS = """
    abs acos acosh asin asinh atan atanh bitwise_not cos cosh erf erfc exp exp2 expm1 isfinite lgamma log
    log10 log1p log2 neg reciprocal rsqrt signbit sin sinh sqrt tan tanh
    add atan2 bitwise_and bitwise_or bitwise_xor eq ge gt le lt maximum minimum mul ne sub where
""".split()


def _same(prim: PrimIDs) -> Translation:
    return lambda out, *args: (prim, args, {})


def _floating(prim: PrimIDs) -> Translation:
    def rule(out: Tensor, *args: Any) -> PrimArguments:
        if not out.is_floating_point():
            raise Unsupported("on integers, eager has its own answers for a zero divisor and a negative exponent")
        return prim, args, {}

    return rule


def _rounding(prim: PrimIDs) -> Translation:
    def rule(out: Tensor, a: Tensor) -> PrimArguments:
        return (prim, (a,), {}) if a.is_floating_point() else _identity(out, a)  # CUDA has no ceil(int)

    return rule


def _convert(out: Tensor, a: Tensor, dtype: torch.dtype) -> PrimArguments:
    return PrimIDs.CONVERT_ELEMENT_TYPE, (a, to_dtype(dtype)), {}


def _identity(out: Tensor, a: Tensor, *args: Any, **kwargs: Any) -> PrimArguments:
    return PrimIDs.SHALLOW_COPY, (a,), {}  # inside a kernel a value has no layout, and no storage to share


def _reshape(out: Tensor, a: Tensor, *args: Any) -> PrimArguments:
    return PrimIDs.RESHAPE, (a, list(out.shape)), {}


def _reduction(prim: PrimIDs) -> Translation:
    def rule(out: Tensor, a: Tensor, dims: Sequence[int], *, output_dtype: torch.dtype | None = None) -> PrimArguments:
        return (prim, (a, list(dims)), {}) if dims else _identity(out, a)

    return rule


def _variance(
    out: Tensor, a: Tensor, dims: Sequence[int], correction: float | None = 1, **kwargs: Any
) -> PrimArguments:
    if not dims or correction not in (0, 1):
        raise Unsupported("variance of a scalar, or with an unusual correction")
    return PrimIDs.VAR, (a, list(dims)), {"correction": int(correction)}


def _slice(out: Tensor, a: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> PrimArguments:
    if step != 1:
        raise Unsupported("a slice with a step")
    dim = canonicalize_dim(a.ndim, dim)
    starts: list[Any] = [0] * a.ndim
    if start is not None:
        starts[dim] = start if start >= 0 else torch.sym_max(start + a.shape[dim], 0)
    ends = [first + size for first, size in zip(starts, out.shape, strict=True)]
    return PrimIDs.SLICE, (a, starts, ends, [1] * a.ndim), {}


def _pad(out: Tensor, a: Tensor, widths: Sequence[int], value: Any = 0) -> PrimArguments:
    if not all(isinstance(width, int) for width in widths):
        raise Unsupported("padding of a symbolic width")
    # Torch lists the last dimension first. The prim takes each one's padding before, after and between the elements.
    padded = [(before, after, 0) for before, after in zip(widths[::2], widths[1::2], strict=True)][::-1]
    unpadded = [(0, 0, 0)] * (a.ndim - len(padded))
    return PrimIDs.PAD, (a, _as_element(value, out), unpadded + padded), {}


def _as_element(value: Any, like: Tensor) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    if like.is_floating_point():
        return float(value)
    return bool(value) if like.dtype == torch.bool else int(value)


def _full(out: Tensor, value: Any) -> PrimArguments:
    return PrimIDs.FULL, (list(out.shape), _as_element(value, out)), {}


def _iota(out: Tensor, length: int, *, start: int, step: int, **kwargs: Any) -> PrimArguments:
    placement = {"device": to_device(out.device), "dtype": to_dtype(out.dtype)}
    return PrimIDs.IOTA, (length,), {"start": start, "step": step, **placement}


RULES: dict[OpOverload, Translation] = {
    **{getattr(prims, name).default: _same(PrimIDs[name.upper()]) for name in _SAME_ARGUMENTS},
    prims.div.default: _floating(PrimIDs.DIV),
    prims.fmod.default: _floating(PrimIDs.FMOD),
    prims.pow.default: _floating(PrimIDs.POW),
    **{getattr(prims, name).default: _rounding(PrimIDs[name.upper()]) for name in ("ceil", "floor", "round", "trunc")},
    prims.convert_element_type.default: _convert,
    # Reductions
    prims.sum.default: _reduction(PrimIDs.SUM),
    prims.amax.default: _reduction(PrimIDs.AMAX),
    prims.amin.default: _reduction(PrimIDs.AMIN),
    prims.var.default: _variance,
    # Shapes
    prims.broadcast_in_dim.default: _same(PrimIDs.BROADCAST_IN_DIM),
    prims.transpose.default: _same(PrimIDs.TRANSPOSE),
    prims.squeeze.default: _same(PrimIDs.SQUEEZE),
    prims.cat.default: _same(PrimIDs.CAT),
    aten.view.default: _reshape,
    aten._unsafe_view.default: _reshape,
    aten.slice.Tensor: _slice,
    aten.constant_pad_nd.default: _pad,
    prims.view_of.default: _identity,
    aten.alias.default: _identity,
    aten.detach.default: _identity,
    aten.clone.default: _identity,
    # Factories
    prims.iota.default: _iota,
    aten.full.default: lambda out, size, value, **kwargs: _full(out, value),
    aten.full_like.default: lambda out, like, value, **kwargs: _full(out, value),
    aten.new_full.default: lambda out, like, size, value, **kwargs: _full(out, value),
    aten.fill.Scalar: lambda out, like, value: _full(out, value),
    aten.scalar_tensor.default: lambda out, value, **kwargs: _full(out, value),
    aten.zeros_like.default: lambda out, like, **kwargs: _full(out, 0),
    aten.ones_like.default: lambda out, like, **kwargs: _full(out, 1),
}
