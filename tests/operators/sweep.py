"""Calls of every op that Inductor may fuse, the values to try them on, and a comparison element by element."""

import itertools
import math
from typing import NamedTuple

import torch

from thunder_amp.executors.inductor._support import POINTWISE

aten = torch.ops.aten

# What to pass for an operator's numbers, by their names. Others get their defaults.
NUMBERS = {
    "self": (0.3, 2),
    "other": (0.3, -2, 2 * math.pi),
    "exponent": (2, 3, 0.5, -0.5, -1, -2, 0, 1.7, 7),
    "alpha": (1, 0.3),
    "beta": (1, 2.5),
    "threshold": (0, 0.3),
    "decimals": (1, -1),
    "approximate": ("none", "tanh"),
    "rounding_mode": (None, "floor", "trunc"),
    "self_is_result": (False,),
    **dict.fromkeys(("min", "min_val"), (-0.3,)),
    **dict.fromkeys(("max", "max_val", "value", "scale", "negative_slope"), (0.7,)),
}


def values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True] * 4)
    if not dtype.is_floating_point:
        largest = torch.iinfo(dtype).max
        sizes = torch.tensor([0, 1, 2, 3, 7, 31, 32, 63, 64, 100, 2**24 + 1, largest // 2, largest], dtype=dtype)
        return torch.cat([sizes, -sizes[1:], -sizes[-1:] - 1])
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 4, info.tiny, 1e-20, 1e-9, 1e-6, 1e-3, 0.1, 0.3, 0.5, 0.7, 1 - info.eps, 1, 1.5, 2, 2.5, 3]
    sizes += [math.pi, 7, 19, 21, 88, 100, 1e3, 6e4, 123456792, 1e20, info.max, math.inf]
    sizes = torch.tensor(sizes, dtype=torch.float64).to(dtype).unique()
    return torch.cat([sizes, -sizes, sizes.new_tensor([math.nan])])


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor
    mask: torch.Tensor

    @classmethod
    def pairs(cls, dtype):
        """Every pair of values is in `a` and `b`. Some come twice, to leave eager no tail for its scalar code."""
        pairs = torch.cartesian_prod(values(dtype), values(dtype))
        a, b = torch.cat([pairs, pairs[: -len(pairs) % 64]]).t()
        order = torch.randperm(len(a), generator=torch.Generator().manual_seed(0))
        return cls(a.contiguous(), b.contiguous(), a[order], order % 2 == 0)

    @classmethod
    def rows(cls, dtype):
        """Rows of ordinary values at many scales and offsets, and rows with one or only special values."""
        generator = torch.Generator().manual_seed(0)
        noise, b, c = torch.randn(3, 24, 40, generator=generator, dtype=torch.float64)
        scales = torch.tensor([1e-20, 1e-6, 1e-3, 1, 30, 1e3]).repeat(4).unsqueeze(1)
        a = noise * scales
        a[6:12] += 10 * scales[:6]
        for row, special in enumerate((math.inf, -math.inf, math.nan, torch.finfo(dtype).min)):
            a[12 + row, 5], a[16 + row] = special, special
        a[20], a[21] = 0, 1
        return cls(a.to(dtype), b.to(dtype), c.to(dtype), b > 0)

    def widened(self):
        return Operands(*(x.double() if x.is_floating_point() else x for x in self))

    def evaluate(self, code):
        return eval(code, {"torch": torch, "aten": aten}, self._asdict())


def pointwise_calls(dtype):
    """Code that calls each overload of each pointwise op, with several choices of its numbers."""
    for packet in sorted(POINTWISE, key=str):
        for operator in (getattr(packet, name) for name in packet.overloads()):
            schema = operator._schema
            if not schema.is_mutable and [str(x.type) for x in schema.returns] == ["Tensor"]:
                tensors = iter("abc")
                for arguments in itertools.product(*(_choices(x, tensors, dtype) for x in schema.arguments)):
                    yield f"{operator}({', '.join(arguments)})"


def _choices(argument, tensors, dtype):
    if "Tensor" in str(argument.type):
        codes = ["mask" if argument.name in ("mask", "condition") else next(tensors)]
    else:
        numbers = NUMBERS.get(argument.name, (argument.default_value,))
        codes = [repr(math.ceil(x) if isinstance(x, float) and not dtype.is_floating_point else x) for x in numbers]
    return [f"{argument.name}={code}" if argument.kwarg_only else code for code in dict.fromkeys(codes)]


def wrong_elements(got, want, exact, slack):
    """Where `got` is neither within a few roundings of eager's `want`, nor as near to `exact` as eager nearly is.

    Each element is judged on its own scale. `slack` adds to that scale, for results that are differences.
    """
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if not want.is_floating_point():
        return got != want
    info = torch.finfo(want.dtype)
    share = info.eps * (1 if info.bits == 16 else 8)
    rounded, got, want = exact.to(want.dtype).double(), got.double(), want.double()

    def is_near(target):
        close = (got - target).abs() <= share * (target.abs() + slack) + info.tiny
        return (got == target) | (got.isnan() & target.isnan()) | (target.isfinite() & close)

    no_worse = want.isfinite() & ((got - exact).abs() <= 2 * (want - exact).abs())
    return ~(is_near(want) | is_near(rounded) | no_worse)
