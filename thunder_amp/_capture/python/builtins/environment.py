"""Environment variables, context variables, imports and the recursion limit."""

import contextvars
import functools
import importlib
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.literals import MISSING
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._unobserved import real_tensors


def _import(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The tensors that a module makes as it is loaded outlive the call."""
    with real_tensors():
        return fn(*args, **kwargs)


class Environment:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards = machine, machine.guards
        self._context_before: dict[contextvars.ContextVar[Any], Any] = {}
        self._recursion_limit = sys.getrecursionlimit()  # the interpreter raises it for its own frames

    def table(self) -> dict[Any, Lookaside]:
        return {
            contextvars.ContextVar.get: self._context_get,
            contextvars.ContextVar.set: self._context_set,
            contextvars.ContextVar.reset: self._context_reset,
            __import__: functools.partial(_import, __import__),
            importlib.import_module: functools.partial(_import, importlib.import_module),
            sys.getrecursionlimit: self._callers_recursion_limit,
            os.getenv: self._environment,
            type(os.environ).get: self._mapping_get,
            type(os.environ).__getitem__: self._environment_item,
        }

    def net_context_changes(self) -> list[Effect]:
        """The context variables that the function leaves changed."""
        changed = [(variable, variable.get(MISSING), before) for variable, before in self._context_before.items()]
        return [Effect(type(variable).set, (variable, now)) for variable, now, before in changed if now is not before]

    def _context_get(self, variable: contextvars.ContextVar[Any], *default: Any) -> Any:
        source, value = self._guards.source(variable), variable.get(MISSING)
        if source is not None and value is self._context_before.get(variable, value):
            code = f"{source.variable}.get({self._guards.constant(MISSING)})"
            if value is MISSING:
                self._guards.require(f"{code} is {self._guards.constant(MISSING)}", f"{source.path} is now set")
                if not default:  # the variable's own may be an object that changes
                    self._guards.read(f"{source.variable}.get()", variable.get(), f"{source.path}.get()")
            else:
                self._guards.read(code, value, f"{source.path}.get()")
        return variable.get(*default)

    def _context_set(self, variable: contextvars.ContextVar[Any], value: Any) -> Any:
        self._context_before.setdefault(variable, variable.get(MISSING))
        return variable.set(value)

    def _context_reset(self, variable: contextvars.ContextVar[Any], token: Any) -> None:
        variable.reset(token)  # a token from outside belongs to another context, and fails

    def _callers_recursion_limit(self) -> int:
        self._machine.questions.ask(sys.getrecursionlimit, (), {})
        return self._recursion_limit

    def _environment(self, key: str, default: Any = None) -> Any:
        code = f"{self._guards.constant(os.environ)}.get({self._guards.constant(key)})"
        value = self._guards.read(code, os.environ.get(key), f"${key}")
        return default if value is None else value

    def _mapping_get(self, mapping: Any, key: Any, default: Any = None) -> Any:
        """`Mapping.get`, which os.environ inherits."""
        try:
            return self._machine.call(operator.getitem, mapping, key)
        except KeyError:
            return default

    def _environment_item(self, environment: Any, key: str) -> Any:
        if (value := self._environment(key, MISSING)) is MISSING:
            raise KeyError(key)
        return value
