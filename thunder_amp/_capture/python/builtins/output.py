"""Printing, logging, warnings and pauses. Nothing reads them back, so tracing skips them and each call replays them."""

import functools
import logging
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
}
_PASS_ON = (lambda fn, /, *args, **kwargs: fn(*args, **kwargs)).__code__


class Output:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards = machine, machine.guards
        self._filters, self._stdout = warnings.filters, sys.stdout

    def table(self) -> dict[Any, Lookaside]:
        table: dict[Any, Lookaside] = {
            print: self._print,
            warnings.warn: self._warn,
            **{fn: functools.partial(self._filter, fn) for fn in (warnings.filterwarnings, warnings.simplefilter)},
            logging.Logger.isEnabledFor: self._is_enabled,
            **{fn: functools.partial(self._replay, fn) for fn in (logging.log, time.sleep, torch.cuda.empty_cache)},
        }
        for name, level in _LEVELS.items():
            table[getattr(logging, name)] = functools.partial(self._replay, getattr(logging, name))
            for kind in (logging.Logger, logging.LoggerAdapter):
                table[getattr(kind, name)] = functools.partial(self._log_at, level)
                table[kind.log] = self._log
        return table

    def _from_line(self, stacklevel: int = 1) -> Callable[..., Any]:
        """Makes a call that seems to come from the interpreted line."""
        stack = self._machine.frames.stack
        if not stack:
            return types.FunctionType(_PASS_ON, {})
        frame = stack[-max(min(stacklevel, len(stack)), 1)]
        return types.FunctionType(frame.placed(_PASS_ON), frame.globals)

    def _replay(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        caller = self._from_line(kwargs.pop("stacklevel", 1))
        self._machine.effects.record(Effect(caller, (fn, *map(self._as_of_now, args)), kwargs))

    def _print(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("file") is None and sys.stdout is not self._stdout:  # the function's own redirection
            if sys.stdout is None:
                return
            kwargs["file"] = sys.stdout
        if self._machine.is_private(kwargs.get("file")):  # the function may read it back
            print(*(self._machine.call(str, x) for x in args), **kwargs)
        else:
            self._replay(print, *args, **kwargs)

    def _as_of_now(self, value: Any) -> Any:
        """The replay comes after all writes to tensors and to the function's own containers."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return value if value.requires_grad and value.is_leaf else value.clone()
        if kind not in (list, tuple, set, dict) or self._guards.source(value) is not None:
            return value
        return kind(map(self._as_of_now, value.items() if kind is dict else value))

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, **_: Any) -> None:
        if warnings.filters is self._filters:
            self._replay(warnings.warn, message, category, stacklevel=stacklevel)
        else:  # the function's own catch_warnings, which is gone by the time of the replay
            self._from_line(stacklevel)(warnings.warn, message, category)

    def _filter(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if warnings.filters is self._filters:
            self._replay(fn, *args, **kwargs)
        else:
            fn(*args, **kwargs)

    def _is_enabled(self, logger: Any, level: int) -> bool:
        return bool(self._machine.questions.ask(type(logger).isEnabledFor, (logger, level), {}))

    def _log_at(self, level: int, logger: Any, /, *args: Any, **kwargs: Any) -> None:
        self._log(logger, level, *args, **kwargs)

    def _log(self, logger: Any, level: int, /, *args: Any, **kwargs: Any) -> None:
        if self._is_enabled(logger, level):
            self._replay(type(logger).log, logger, level, *args, **kwargs)
