"""Sizes that vary from call to call, worked out on the host from a region's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from thunder_amp._torch.tracing import PythonPrinter
from thunder_amp.executors.nvfuser._prims import Unsupported


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt | torch.SymFloat) and not size.node.expr.is_number


def evaluator(sizes: Any, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """A function from a call's arguments to the values of `sizes`, a size or nested sequences of them, as tuples."""
    places: dict[sympy.Expr, sympy.Symbol] = {}
    for i, x in enumerate(inputs):
        found: Any = enumerate(x.shape) if isinstance(x, torch.Tensor) else [(None, x)]
        for dim, size in found:
            if is_symbolic(size) and size.node.expr.is_symbol:
                code = f"args[{i}]" if dim is None else f"args[{i}].shape[{dim}]"
                places[size.node.expr] = sympy.Symbol(code, integer=True, positive=True)

    def to_code(value: Any) -> str:
        if isinstance(value, Sequence):
            items = "".join(f"{to_code(item)}, " for item in value)
            return f"({items})"
        if not is_symbolic(value):
            return repr(int(value))
        if not value.node.expr.free_symbols <= places.keys():
            raise Unsupported(f"the size {value} does not follow from its inputs")
        return str(PythonPrinter().doprint(value.node.expr.xreplace(places)))

    function: Callable[[Sequence[Any]], Any] = eval(f"lambda args: {to_code(sizes)}", {"math": math, "torch": torch})
    return function
