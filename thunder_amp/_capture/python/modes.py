"""Function and dispatch modes that the function enters. Torch calls their handlers, which are interpreted even so."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import home, is_interpreted, within
from thunder_amp._errors import UnsupportedError
from thunder_amp._torch.dispatch import TorchDispatchMode


class _FunctionMode(TorchFunctionMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, *args: Any) -> Any:  # type: ignore[override]
        return self._handler(*args)


class _DispatchMode(TorchDispatchMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, *args: Any) -> Any:  # type: ignore[override]
        return self._handler(*args)


class _Entered(NamedTuple):
    base: Any  # torch's class of modes
    mode: Any
    on_stack: Any  # the mode, or what stands in for it


class EnteredModes:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._entered: list[_Entered] = []

    def table(self) -> dict[Any, Lookaside]:
        table: dict[Any, Lookaside] = {}
        for base, stand_in, name in (
            (TorchFunctionMode, _FunctionMode, "__torch_function__"),
            (TorchDispatchMode, _DispatchMode, "__torch_dispatch__"),
        ):
            table[base.__enter__] = functools.partial(self._enter, base, stand_in, name)
            table[base.__exit__] = functools.partial(self._exit, base)
        return table

    def _enter(self, base: Any, stand_in: type, name: str, mode: Any) -> Any:
        machine, entered = self._machine, mode
        handler = machine.attributes.of_class(type(mode), name)
        if type(handler) is FunctionType and within(home(handler), ("torch",)):  # torch's wrapper keeps Dynamo out
            handler = getattr(handler, "__wrapped__", handler)
            machine.guards.adopt(handler, f"{type(mode).__name__}.{name}")
        if is_interpreted(handler):
            entered = stand_in(functools.partial(machine.callback(handler), mode))
        else:
            machine.guards.escape(mode, pin=True)
        base.__enter__(entered)
        self._entered.append(_Entered(base, mode, entered))
        return mode

    def _exit(self, base: Any, mode: Any, *error: Any) -> None:
        if not self._entered or self._entered[-1].mode is not mode:
            raise UnsupportedError("It leaves a mode that is not the last one that it entered.")
        base.__exit__(self._entered.pop().on_stack, *error)

    @contextlib.contextmanager
    def left_again(self) -> Iterator[None]:
        """Our own modes lie beneath the function's, and cannot be left before those are."""
        try:
            yield
            if self._entered:
                raise UnsupportedError("It returns inside a mode that it has entered.")
        finally:
            while self._entered:
                last = self._entered[-1]
                self._exit(last.base, last.mode, None, None, None)
