"""Calls that read some state of the process. The guards ask them again."""

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.literals import concrete, is_literal
from thunder_amp._errors import unguardable


class Questions:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._asked: dict[Hashable, functools.partial[Any]] = {}

    def ask(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = concrete(args), concrete(kwargs)
        for value in (*args, *kwargs.values()):
            if (source := self._guards.source(value)) is not None:
                self._guards.pin(source)
        question = functools.partial(fn, *args, **kwargs)
        answer = question()
        if not (is_literal(_comparable(answer)) or isinstance(answer, (type, ModuleType))):
            raise unguardable(f"the result of {fn.__name__}()")
        arguments = (x if is_literal(x) and type(x) is not slice else id(x) for x in (*args, *kwargs.values()))
        self._asked.setdefault((id(fn), *arguments, *kwargs), question)
        return answer

    def guard(self) -> None:
        """Once the caller's state is back. The function may have changed an answer, but does so on every call."""
        for question in self._asked.values():
            answer, code = question(), f"{self._guards.constant(question)}()"
            name = f"{question.func.__name__.lstrip('_')}()"
            code = code if is_literal(answer) else f"{self._guards.constant(_comparable)}({code})"
            self._guards.read(code, _comparable(answer), name)


def _comparable(answer: Any) -> Any:
    if type(answer) is set:
        return tuple(sorted(answer))
    return tuple(answer) if type(answer) is list else answer
