"""Arithmetic on symbolic numbers, held to what Python gives for plain ones."""

import operator
from typing import Any

import torch

from thunder_amp._capture.python import floats
from thunder_amp._capture.python.literals import LARGEST_SYMBOL, NUMBER_TYPES, concrete

# Kernels compute with 64 bits. A symbol can be multiplied by a small constant without a check.
_LARGEST_FACTOR, _LARGEST_RESULT = 2**16, 2**62


def involves_symbol(left: Any, right: Any) -> bool:
    """Whether both are numbers, and one is a symbol."""
    kinds = {type(left), type(right)}
    return not kinds.isdisjoint(NUMBER_TYPES) and kinds <= {*NUMBER_TYPES, *NUMBER_TYPES.values()}


def operate(name: str, left: Any, right: Any) -> Any:
    """A binary operator, named as in the `operator` module. What symbols cannot follow is done on their values."""
    fn = getattr(operator, f"__{name}__")
    if (exact := floats.apply(fn, left, right)) is not NotImplemented:
        return exact
    has_float = not {type(left), type(right)}.isdisjoint((float, torch.SymFloat))
    if has_float and name in ("floordiv", "mod") and _has_examples(left, right):  # torch divides first, which rounds
        return fn(concrete(left), concrete(right))
    result = fn(left, right)
    if type(result) is torch.SymFloat:
        # SymPy regroups sums and products as if they were exact, but does not look through a division.
        return result / 1.0 if name in ("add", "sub", "mul") else result
    if type(result) is torch.SymInt and _may_overflow(name, left, right) and _has_examples(result):
        if not -_LARGEST_RESULT < result < _LARGEST_RESULT:
            return fn(concrete(left), concrete(right))
    return result


def _may_overflow(name: str, left: Any, right: Any) -> bool:
    constants = [abs(x) for x in (left, right) if type(x) in (int, bool)]
    if name == "mul":
        return not constants or constants[0] > _LARGEST_FACTOR
    return name in ("pow", "lshift") or any(x > LARGEST_SYMBOL for x in constants)


def _has_examples(*numbers: Any) -> bool:
    """A number that was read from a tensor has none."""
    return all(x.node.has_hint() for x in numbers if type(x) in NUMBER_TYPES)
