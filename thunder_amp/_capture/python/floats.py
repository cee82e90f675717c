"""Floats that change from call to call, as symbols whose arithmetic is Python's own.

SymPy would regroup sums, and lose the sign of zero and digits of constants. So it never sees a formula. Each result is
a new symbol that a line of the guards works out, and each decision is a guard that asks the same question again.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.literals import NUMBER_TYPES
from thunder_amp._ir import FLOAT_PREFIX, Names, Number

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
# What torch's own code may do with a symbol, by the names of its node's methods.
_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_INFIX, "neg", "pos")},
    **{"float_truediv": operator.truediv, "float_pow": operator.pow, "abs": abs, "round": round},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "sym_int": int, "sym_sqrt": math.sqrt},
    **{"sym_min": min, "sym_max": max, "is_integer": float.is_integer},
}


class _FloatNode(SymNode):
    def __init__(self, floats: "Floats", expression: sympy.Expr, example: float, constant: float | None = None) -> None:
        super().__init__(expression, floats.shape_env, float, example, constant)
        self.floats = floats

    def guard_float(self, file: Any, line: Any) -> float:
        """Something needs the number itself."""
        if self.constant is None:
            self.floats.fix(self)
        return self.hint  # type: ignore[return-value]

    def bool_(self) -> bool:
        return bool(self.floats.apply(bool, _number(self)))

    def wrap_float(self, num: float) -> SymNode:
        return _FloatNode(self.floats, sympy.Float(num), num, constant=num)

    def _apply(self, fn: Callable[..., Any], *others: Any) -> SymNode:
        result = self.floats.apply(fn, *(_number(x) for x in (self, *others) if x is not None))
        if type(result) is torch.SymFloat:
            return result.node  # type: ignore[no-any-return]
        wrap: dict[type, Callable[[Any], SymNode]] = {float: self.wrap_float, int: self.wrap_int, bool: self.wrap_bool}
        return wrap[type(result)](result)


for _name, _fn in _METHODS.items():
    setattr(_FloatNode, _name, functools.partialmethod(_FloatNode._apply, _fn))


def _number(node: Any) -> Any:
    if not isinstance(node, SymNode):
        return node
    if node.constant is not None:
        return node.constant
    return next(kind for kind, plain in NUMBER_TYPES.items() if plain is node.pytype)(node)


def is_float_symbol(value: Any) -> bool:
    return type(value) is torch.SymFloat and type(value.node) is _FloatNode


def fixed(value: Any) -> Any:
    """For code that takes only real floats."""
    if type(value) in (list, tuple) and any(map(is_float_symbol, value)):
        return type(value)(map(fixed, value))
    return float(value) if is_float_symbol(value) else value


def apply(fn: Callable[..., Any], *operands: Any) -> Any:
    """A pure function of numbers. NotImplemented unless one is such a symbol, and all are numbers."""
    symbol = next(filter(is_float_symbol, operands), None)
    if symbol is None or not all(type(x) in (*NUMBER_TYPES, *NUMBER_TYPES.values()) for x in operands):
        return NotImplemented
    return symbol.node.floats.apply(fn, *operands)


class Floats:
    def __init__(self, guards: Guards, names: Names, shape_env: ShapeEnv, numbers: list[Number]) -> None:
        """Each symbol is added to `numbers`."""
        self._guards, self._names, self.shape_env, self._numbers = guards, names, shape_env, numbers

    def new(self, example: float) -> torch.SymFloat:
        name = self._names.numbered(FLOAT_PREFIX)
        self._numbers.append(Number(name, (name,), example))
        return torch.SymFloat(_FloatNode(self, sympy.Symbol(name, real=True), example))

    def fix(self, node: _FloatNode) -> None:
        self._guards.read(str(node.expr), node.hint, self._guards.named(node.expr))

    def apply(self, fn: Callable[..., Any], *operands: Any) -> Any:
        """A symbol for a result that is a float. Any other result is guarded."""
        guards, numbers = self._guards, list(map(Number.of, operands))
        if not any(map(is_float_symbol, operands)) or any(getattr(x, "example", 0) is None for x in numbers):
            return fn(*map(fixed, operands))  # the guards cannot know a number that is read from a tensor
        codes = [f"({x})" if isinstance(x, Number) else guards.constant(x) for x in numbers]
        code = f"{guards.constant(fn)}({', '.join(codes)})"
        text = _describe(fn, [guards.named(x) for x in numbers])
        try:
            result = fn(*(x.example if isinstance(x, Number) else x for x in numbers))
        except (ArithmeticError, ValueError):  # which the function may catch
            return fn(*(NUMBER_TYPES.get(type(x), type(x))(x) for x in operands))
        if type(result) is not float:
            return guards.read(code, result, text)
        symbol = self.new(result)
        guards.bind(Number.of(symbol), code, text)
        guards.require(f"type({Number.of(symbol)}) is float", f"{text} is no longer a float")
        return symbol


def _describe(fn: Callable[..., Any], operands: list[str]) -> str:
    infix = _INFIX.get(fn.__name__) if len(operands) == 2 else None
    return f"({operands[0]} {infix} {operands[1]})"[:200] if infix else f"{fn.__name__}({', '.join(operands):.200})"
