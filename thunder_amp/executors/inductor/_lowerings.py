"""Formulas for the ops whose own code in Inductor is far from eager's at some values.

They replace a region's own ops only. Inside another op, such as the `erf` in `gelu`, Inductor's code is good enough.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_amp._torch.inductor import fused_multiply_add

aten = torch.ops.aten

# Taylor's series of erf(x) / x in the square of x, highest power first. It has float32's accuracy up to the bound.
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in reversed(range(6))]
_ERF_BOUND = 0.5
_TANH_NUMERATOR = (1, 990, 135135, 4729725, 34459425)
_TANH_DENOMINATOR = (45, 13860, 945945, 16216200, 34459425)
_TANH_SATURATES = 5.0  # from here on it rounds to 1 in 16 bits
_SCALING, _ADDING = (aten.mul, aten.div), (aten.add, aten.sub, aten.rsub)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _erf(x: Tensor) -> Tensor:
    """The CPU's vector code is accurate to 1e-7 of one, not of the result."""
    if not x.is_cpu or x.dtype is torch.float64:
        return x.erf()
    return torch.where(x.abs() < _ERF_BOUND, x * _polynomial(_ERF_SERIES, x * x), x.erf())


def _expm1(x: Tensor) -> Tensor:
    """The CPU's vector code is `exp(x) - 1`."""
    return (x / 2).tanh() * (x.exp() + 1) if x.is_cpu else x.expm1()


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


def _addcmul(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return fused_multiply_add(value * a, b, x)


def _coarse_tanh(x: Tensor) -> Tensor:
    """For a 16-bit result: Lambert's continued fraction, which needs no call of a library function."""
    x = x.clamp(-_TANH_SATURATES, _TANH_SATURATES)
    square = x * x
    return x * (_polynomial(_TANH_NUMERATOR, square) / _polynomial(_TANH_DENOMINATOR, square))


_FORMULAS: dict[Any, Callable[..., Tensor]] = {
    aten.erf.default: _erf,
    aten.expm1.default: _expm1,
    aten.elu.default: _elu,
    aten.celu.default: lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    aten.atanh.default: lambda x: (x.log1p() - (-x).log1p()) / 2,
    aten.pow.Tensor_Scalar: lambda x, exponent: x.rsqrt() if exponent == -0.5 else x**exponent,
    # In eager's order, so that they overflow where eager does.
    aten.addcmul.default: _addcmul,
    aten.addcdiv.default: lambda x, a, b, value=1: x + value * a / b,
    aten.sigmoid_backward.default: lambda grad, y: grad * (1 - y) * y,
}


def _has_unrounded_number(node: torch.fx.Node, result: Tensor) -> bool:
    """Whether eager keeps its second operand in float32, and Inductor would round that to the result's 16 bits.

    Inductor does so with all but constants. In float16, a division by a large size or count would then give 0.
    """
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in _SCALING and (packet not in _ADDING or result.is_cpu):
        return False
    if isinstance(node.kwargs.get("alpha"), torch.fx.Node):
        return True
    if not isinstance(operand := node.args[1], torch.fx.Node):
        return False
    value = operand.meta["val"]
    if isinstance(value, Tensor):  # only on the CPU does eager take one without dimensions for a number
        return value.is_cpu and value.ndim == 0 and value.dtype is not result.dtype
    return True


def _formula_for(node: torch.fx.Node) -> Callable[..., Tensor] | None:
    result = node.meta.get("val")
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return None
    if result.itemsize == 2:
        if node.target is aten.tanh.default and result.is_cpu:
            return _coarse_tanh
        if callable(node.target) and _has_unrounded_number(node, result):
            return node.target  # the same op, but in float32
    return _FORMULAS.get(node.target)


class _WithFormulas(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        if (formula := _formula_for(node)) is None:
            return super().run_node(node)
        # As in eager's kernels, 16-bit values are worked on in float32 and rounded once.
        dtype = node.meta["val"].dtype
        wide = torch.promote_types(dtype, torch.float32)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return formula(*(x.to(wide) if isinstance(x, Tensor) else x for x in args), **kwargs).to(dtype)


def lowered(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Runs the graph with these formulas in place of their ops."""
    return _WithFormulas(graph).run
