"""Writes the code that makes a Python value again on each call, with real tensors where tracing had fake ones."""

import copy
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from thunder_amp._capture.python.arrays import is_buffer
from thunder_amp._capture.python.attributes import TensorAttributes
from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.journal import CONTAINERS, base_container
from thunder_amp._capture.python.literals import NUMBER_TYPES, is_literal
from thunder_amp._capture.python.native import is_stateful
from thunder_amp._capture.python.reach import holds_fakes
from thunder_amp._errors import UnsupportedError
from thunder_amp._torch.tracing import FakeTensor

_RUN_TIME = (torch.Tensor, *NUMBER_TYPES)
_MADE_FROM = {slice: attrgetter("start", "stop", "step"), types.MethodType: attrgetter("__func__", "__self__")}
_COPIED_BY_WRAPS = ("__module__", "__name__", "__qualname__", "__doc__")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def _can_make(new: Callable[[type], Any], kind: type) -> bool:
    try:
        new(kind)
    except TypeError:  # its state lies in C
        return False
    return True


class Rebuilder:
    def __init__(self, guards: Guards, created: dict[int, Any], computed: Callable[[Any], str], prefix: str) -> None:
        """`computed` gives the code for a tensor or a symbolic number. `created` has the objects made while tracing."""
        self.lines: list[str] = []
        self._guards, self._created, self._computed, self._prefix = guards, created, computed, prefix
        self._built: dict[int, tuple[Any, str]] = {}

    def replay(self, effect: Effect) -> None:
        arguments = [*map(self.build, effect.args), *(f"{key}={self.build(x)}" for key, x in effect.kwargs.items())]
        self.lines.append(f"{self._guards.constant(effect.fn)}({', '.join(arguments)})")

    def _assign(self, value: Any, code: str) -> str:
        variable = f"{self._prefix}{len(self._built)}"
        self._built[id(value)] = value, variable
        self.lines.append(f"{variable} = {code}")
        return variable

    def _items(self, values: Any) -> str:
        return "".join(f"{self.build(value)}, " for value in values)

    def build(self, value: Any) -> str:
        guards, kind = self._guards, type(value)
        if id(value) in self._built:
            return self._built[id(value)][1]
        if kind is types.FunctionType and value in guards.callbacks:  # it works only while tracing
            return self.build(guards.callbacks[value])
        if not issubclass(kind, _RUN_TIME) and holds_fakes(value if issubclass(kind, type) else kind, guards):
            raise UnsupportedError("A class that holds a computed tensor leaves the function.")
        if (source := guards.source(value)) is not None:
            return source.variable
        if is_literal(value):
            return guards.constant(value)
        if kind is FakeTensor and isinstance(value, torch.nn.Parameter):
            raise UnsupportedError("A Parameter is made, and outlives the call.")
        if issubclass(kind, _RUN_TIME):
            variable = self._assign(value, self._computed(value))
            if isinstance(attributes := self._created.get(id(value)), TensorAttributes):
                for name in attributes.names:
                    self.lines.append(f"setattr({variable}, {name!r}, {self.build(getattr(value, name))})")
            return variable
        if issubclass(kind, CONTAINERS):
            return self._container(value)
        if kind is types.FunctionType and (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
            return self._function(value)
        if kind is types.CellType:
            variable = self._assign(value, f"{guards.constant(kind)}()")
            if value != types.CellType():
                self.lines.append(f"{variable}.cell_contents = {self.build(value.cell_contents)}")
            return variable
        if kind in _MADE_FROM:
            return self._assign(value, f"{guards.constant(kind)}({self._items(_MADE_FROM[kind](value))})")
        if kind is functools.partial:
            arguments = self._items((value.func, *value.args))
            code = f"{guards.constant(kind)}({arguments}**{self.build(value.keywords)})"
            return self._state(value, self._assign(value, code))
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, (*CONTAINERS, torch.Tensor)):
            return f"{self.build(value.__self__)}.{value.__name__}"
        return self._instance(value)

    def _instance(self, value: Any) -> str:
        guards, kind = self._guards, type(value)
        if is_buffer(value) and kind is not memoryview and not holds_fakes(value, guards):
            return self._assign(value, f"{guards.constant(copy.copy)}({guards.constant(value)})")
        if kind is torch.Generator and id(value) in self._created:  # the trace has just drawn from it
            return self._assign(value, f"{guards.constant(value)}.clone_state()")
        if kind in _GENERATORS:
            return self._assign(value, f"{guards.constant(copy.deepcopy)}({guards.constant(value)})")
        if isinstance(value, BaseException) and kind.__new__ is not OSError.__new__:  # which has fields of its own
            new = f"{guards.constant(kind)}.__new__({guards.constant(kind)}, {self._items(value.args)})"
            return self._state(value, self._assign(value, new))
        if id(value) in self._created and is_stateful(kind):
            raise UnsupportedError(f"A {kind.__name__} object is made, and outlives the call.")
        if isinstance(value, (Iterator, type({}.values()), type({}.items()), torch.autograd.graph.Node)):
            raise UnsupportedError(f"A {kind.__name__} object leaves the function. Return a list or a tensor.")
        is_made_here = (id(value) in self._created and not issubclass(kind, type)) or kind is types.SimpleNamespace
        if is_made_here or holds_fakes(value, guards):
            make: Any = types.SimpleNamespace.__new__ if isinstance(value, types.SimpleNamespace) else object.__new__
            if not (is_made_here or kind.__new__ is object.__new__) or not _can_make(make, kind):
                raise UnsupportedError(f"A {kind.__name__} object leaves the function, and cannot be made again.")
            return self._state(value, self._assign(value, f"{guards.constant(make)}({guards.constant(kind)})"))
        return guards.constant(value)

    def _container(self, value: Any) -> str:
        kind, base = type(value), base_container(value)
        constant = self._guards.constant
        if base in (tuple, frozenset):
            items = f"({self._items(base.__iter__(value))})"
            if kind is tuple:
                return self._assign(value, items)
            if kind is torch.Size or hasattr(kind, "n_fields"):  # torch.return_types
                return self._assign(value, f"{constant(kind)}({items})")
            return self._state(value, self._assign(value, f"{constant(base)}.__new__({constant(kind)}, {items})"))
        # Made empty first, since it may hold itself.
        empty: dict[type, str] = {list: "[]", dict: "{}"}
        variable = self._assign(value, empty.get(kind) or f"{constant(kind)}.__new__({constant(kind)})")
        if base is deque:
            self.lines.append(f"{constant(deque)}.__init__({variable}, maxlen={value.maxlen})")
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                self.lines.append(f"{constant(base.__setitem__)}({variable}, {self.build(key)}, {self.build(item)})")
        elif items := self._items(base.__iter__(value)):
            self.lines.append(f"{constant(base.update if base is set else base.extend)}({variable}, ({items}))")
        return self._state(value, variable)

    def _function(self, function: types.FunctionType) -> str:
        constant = self._guards.constant
        # A cell may hold the function itself, so the cells are filled once it exists.
        cells = function.__closure__ or ()
        unfilled = [cell for cell in cells if self._guards.source(cell) is None and id(cell) not in self._built]
        for cell in unfilled:
            self._assign(cell, f"{constant(types.CellType)}()")
        parts = constant(function.__code__), constant(function.__globals__), "None", self.build(function.__defaults__)
        variable = self._assign(function, f"{constant(types.FunctionType)}({', '.join(parts)}, ({self._items(cells)}))")
        self.lines.append(f"{variable}.__kwdefaults__ = {self.build(function.__kwdefaults__)}")
        if hasattr(function, "__wrapped__"):
            self.lines += [f"{variable}.{name} = {getattr(function, name)!r}" for name in _COPIED_BY_WRAPS]
        for cell in unfilled:
            if cell != types.CellType():
                self.lines.append(f"{self.build(cell)}.cell_contents = {self.build(cell.cell_contents)}")
        return self._state(function, variable)

    def _state(self, value: Any, variable: str) -> str:
        """Fill in an object's attributes, as unpickling would: past any `__setattr__`."""
        for kind in type(value).__mro__:
            for name, slot in vars(kind).items():
                is_state = "__slots__" in vars(kind) or name == "default_factory"
                if type(slot) is types.MemberDescriptorType and is_state and hasattr(value, name):
                    self.lines.append(
                        f"{self._guards.constant(slot)}.__set__({variable}, {self.build(slot.__get__(value))})"
                    )
        if type(value).__dictoffset__ and (state := object.__getattribute__(value, "__dict__")):
            items = ", ".join(f"{name!r}: {self.build(item)}" for name, item in list(state.items()))
            self.lines.append(f"object.__getattribute__({variable}, '__dict__').update({{{items}}})")
        return variable
