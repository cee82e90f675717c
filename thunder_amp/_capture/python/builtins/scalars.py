"""Arithmetic, and conversions to numbers and text."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture.python import floats
from thunder_amp._capture.python.attributes import find
from thunder_amp._capture.python.literals import concrete
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.opcodes import ARITHMETIC
from thunder_amp._capture.python.operators import operate

_CONVERSIONS: dict[Any, str] = {
    int: "__int__",
    float: "__float__",
    abs: "__abs__",
    hash: "__hash__",
    operator.index: "__index__",
}
_OPERATORS = [*ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), "eq", "ne", "lt", "le", "gt", "ge"]
_MATH = [
    getattr(math, name)
    for name in """sqrt pow exp expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh erf fabs
        copysign hypot radians isnan isinf isfinite""".split()
]


def _on_floats(fn: Callable[..., Any], otherwise: Lookaside, *args: Any, **kwargs: Any) -> Any:
    result = NotImplemented if kwargs else floats.apply(fn, *args)
    return otherwise(*args, **kwargs) if result is NotImplemented else result


def _falls_to_next_method(name: str, value: Any, specification: Any = "", *_: Any) -> bool:
    """In C, `__format__` without a specification calls `__str__`, and only `object.__str__` calls `__repr__`."""
    return not specification if name == "__format__" else find(type(value), name)[1] is object


class Scalars:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards, self._attributes = machine, machine.guards, machine.attributes

    def table(self) -> dict[Any, Lookaside]:
        table: dict[Any, Lookaside] = {
            **{fn: functools.partial(self._natively, fn) for fn in _MATH},
            min: functools.partial(self._extreme, min, torch.sym_min),
            max: functools.partial(self._extreme, max, torch.sym_max),
            sum: self._sum,
            round: self._round,
            pow: self._power,
            divmod: self._divmod,
            str: functools.partial(self._text, str, ("__str__", "__repr__")),
            repr: functools.partial(self._text, repr, ("__repr__",)),
            format: functools.partial(self._text, format, ("__format__", "__str__", "__repr__")),
            **{fn: functools.partial(self._convert, fn, name) for fn, name in _CONVERSIONS.items()},
        }
        for name in _OPERATORS:
            table[getattr(operator, f"__{name}__")] = functools.partial(operate, self._machine, name)
        return table | {fn: functools.partial(_on_floats, fn, table[fn]) for fn in (*_MATH, min, max, round, pow)}

    def _natively(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._machine.natively(fn, args, kwargs)

    def _extreme(self, fn: Callable[..., Any], symbolic: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and {type(arg) for arg in args} - {int} == {torch.SymInt}:
            return symbolic(*args)  # a comparison would be guarded
        if len(args) == 1:
            args = (self._machine.call(list, args[0]),)
        self._guards.escape(args, pin=kwargs.get("key") is None)
        return fn(*args, **self._machine.with_watched_key(kwargs))

    def _sum(self, iterable: Any, /, *args: Any, **kwargs: Any) -> Any:
        items = self._machine.call(list, iterable)
        if len(items) > 1 and {type(x) for x in items} & {torch.SymFloat}:  # newer Pythons sum floats more exactly
            items = concrete(items)
        return self._machine.natively(sum, (items, *args), kwargs)

    def _round(self, number: Any, ndigits: Any = None) -> Any:
        if type(number) is torch.SymInt and ndigits is not None and ndigits < 0:  # a SymInt would ignore them
            unit = 10 ** -concrete(ndigits)
            is_odd = number // unit % 2  # a tie goes to the even side
            return (number + unit // 2 - 1 + is_odd) // unit * unit
        return self._machine.natively(round, (number,) if ndigits is None else (number, concrete(ndigits)), {})

    def _power(self, base: Any, exp: Any, mod: Any = None) -> Any:
        if mod is None:
            return operate(self._machine, "pow", base, exp)
        return self._machine.natively(pow, concrete((base, exp, mod)), {})

    def _divmod(self, left: Any, right: Any) -> Any:
        if {type(left), type(right)} & {torch.SymInt, torch.SymFloat}:
            return operate(self._machine, "floordiv", left, right), operate(self._machine, "mod", left, right)
        return self._machine.natively(divmod, (left, right), {})

    def _convert(self, fn: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and (method := self._attributes.special(args[0], name)) is not None:
            return self._machine.call(method, args[0])
        if fn is float and args and type(args[0]) in (torch.SymInt, torch.SymFloat):
            return torch.sym_float(args[0])
        if fn is int and len(args) == 1 and type(args[0]) in (torch.SymInt, torch.SymFloat):
            return torch.sym_int(args[0])
        self._guards.escape(args, pin=True)
        return fn(*args, **kwargs)

    def _text(self, fn: Callable[..., str], methods: tuple[str, ...], *args: Any, **kwargs: Any) -> str:
        for name in methods if args else ():
            if (method := self._attributes.special(args[0], name)) is not None:
                specification = (args[1:] or ("",)) if name == "__format__" else ()
                return str(self._machine.call(method, args[0], *specification))
            if not _falls_to_next_method(name, *args):
                break
        self._guards.escape(args, pin=True)
        return fn(*map(concrete, args), **kwargs)
