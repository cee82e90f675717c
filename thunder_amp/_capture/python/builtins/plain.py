"""C code that is pure for some arguments only, or that reads a setting which no argument shows."""

import decimal
import io
import pickle
from collections.abc import Hashable
from typing import Any

import numpy as np

from thunder_amp._capture.python.literals import concrete
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._errors import refusal

_refuse_object = refusal("Pickling an object that is not plain data")


class _Pickler(pickle.Pickler):
    reducer_override = _refuse_object  # it is asked for all but numbers, text and the built-in containers


class _Unpickler(pickle.Unpickler):
    find_class = _refuse_object


def decimal_settings() -> Hashable:
    context = decimal.getcontext()
    traps = tuple(signal.__name__ for signal, is_set in context.traps.items() if is_set)
    return context.prec, context.rounding, context.Emin, context.Emax, context.capitals, context.clamp, traps


def numpy_settings() -> Hashable:
    return *np.geterr().values(), *map(repr, np.get_printoptions().values())


class Plain:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards = machine, machine.guards
        self._context = decimal.getcontext()

    def table(self) -> dict[Any, Lookaside]:
        return {pickle.dumps: self._dumps, pickle.loads: self._loads, decimal.getcontext: self._decimal_context}

    def _dumps(self, value: Any, *args: Any, **kwargs: Any) -> bytes:
        self._guards.escape(value)
        _Pickler(stream := io.BytesIO(), *args, **kwargs).dump(concrete(value))
        return stream.getvalue()

    def _loads(self, data: Any, /, **kwargs: Any) -> Any:
        self._guards.escape(data)
        return _Unpickler(io.BytesIO(data), **kwargs).load()

    def _decimal_context(self) -> decimal.Context:
        if (context := decimal.getcontext()) is self._context:  # else it is the function's own
            self._guards.read(f"{self._guards.constant(decimal.getcontext)}()", context, "the decimal context")
        return context

    def guard_settings(self) -> None:
        """Any operator may have read those of a library whose module, classes or values the function has seen."""
        seen = [x for held in self._guards.constants.values() for x in (held if type(held) is tuple else (held,))]
        kinds = {x if issubclass(type(x), type) else type(x) for x in seen}
        if any(issubclass(kind, decimal.Decimal) for kind in kinds):
            self._machine.questions.ask(decimal_settings, (), {})
        if np.ndarray in kinds or any(x is np for x in seen):
            self._machine.questions.ask(numpy_settings, (), {})
