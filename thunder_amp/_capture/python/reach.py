"""Whether an object, or code that runs natively, leads to a fake tensor. None may outlive tracing."""

import gc
import logging
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.journal import CONTAINERS, base_container
from thunder_amp._capture.python.literals import NUMBER_TYPES, is_literal
from thunder_amp._capture.python.native import home, is_interpreted, within
from thunder_amp._torch.modules import CHILDREN, MODULE_MEMBERS
from thunder_amp._torch.tracing import FakeTensor

_NOT_MADE_HERE = (types.ModuleType, types.FrameType, types.CodeType, logging.Logger)
_SHOW_ALL = {"__dict__", "vars", "globals"}


def _is_importable(kind: type) -> bool:
    outermost = kind.__qualname__.partition(".")[0]
    is_in_module = outermost in getattr(sys.modules.get(kind.__module__), "__dict__", ())
    return kind.__module__ == "builtins" or (is_in_module and "<locals>" not in kind.__qualname__)


def holds_fakes(value: Any, guards: Guards) -> bool:
    """Whether an object that was made while tracing leads to a fake tensor or a symbol."""
    seen, waiting = set(), [value]
    while waiting:
        value = waiting.pop()
        kind = type(value)
        source = guards.source(value)  # any class that was looked into has one
        if id(value) in seen or issubclass(kind, _NOT_MADE_HERE) or (source and not issubclass(kind, type)):
            continue
        if issubclass(kind, (FakeTensor, *NUMBER_TYPES)):
            return True
        seen.add(id(value))
        if issubclass(kind, type):
            attributes = {} if _is_importable(value) else vars(value)
            waiting += [x for name, x in attributes.items() if not (source and name in source.written)]
        elif kind is weakref.ref:
            waiting.append(value())
        elif kind is types.FunctionType:
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
        elif issubclass(kind, np.ndarray) and value.dtype == object:
            waiting += value.flat
        else:
            waiting += gc.get_referents(value)
    return False


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from names_in(constant)
        elif type(constant) is str:  # as for `getattr`
            yield constant


def _held_by(value: Any) -> list[Any]:
    """What it gives to code that uses no attribute's name."""
    kind = type(value)
    if kind is types.FunctionType:
        cells = (cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        named = (value.__globals__.get(name) for name in names_in(value.__code__))
        return [*cells, *named, value.__defaults__, value.__kwdefaults__]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind in (property, staticmethod, classmethod):
        return [value.fget if kind is property else value.__func__]
    if issubclass(kind, CONTAINERS):
        return [*base_container(value).__iter__(value), *(dict.values(value) if issubclass(kind, dict) else ())]
    return []


def _namespaces(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, type):
        return [vars(base) for base in value.__mro__]
    own = [object.__getattribute__(value, "__dict__")] if kind.__dictoffset__ else []
    if issubclass(kind, torch.nn.Module):
        own += [own[0].get(key, {}) for key in MODULE_MEMBERS]
    slots = {name: slot for base in kind.__mro__ if "__slots__" in vars(base) for name, slot in vars(base).items()}
    filled = (name for name, slot in slots.items() if type(slot) is types.MemberDescriptorType and hasattr(value, name))
    return [*own, {name: getattr(value, name) for name in filled}, *(vars(base) for base in kind.__mro__)]


def may_reach_fakes(function: Any, arguments: list[Any]) -> bool:
    """It follows the attributes whose names occur in the function, or in any that the function may come to call."""
    names = {"__call__", "__wrapped__", "__getattr__", "__getitem__", "__iter__"}
    seen: dict[int, Any] = {}
    namespaces: list[Any] = []
    waiting: list[Any] = [function, arguments]
    while waiting:
        while waiting:
            value = waiting.pop()
            if issubclass(type(value), (FakeTensor, *NUMBER_TYPES)):
                return True
            is_function = type(value) is types.FunctionType
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if is_literal(value) or (is_function and (not is_interpreted(value) or within(home(value), ("torch",)))):
                continue
            names.update(names_in(value.__code__) if is_function else ())
            waiting += _held_by(value)
            if issubclass(type(value), torch.nn.Module) and not any(value is x for x in arguments[:1]):  # not `self`
                waiting += [type(value).forward, *vars(value).get(CHILDREN, {}).values()]
            namespaces += [(space, type(value)) for space in _namespaces(value)]
        for space, kind in namespaces:
            shows_all = type(space) is dict and kind is not types.ModuleType and not names.isdisjoint(_SHOW_ALL)
            waiting += [space[name] for name in (list(space) if shows_all else names & space.keys())]
        waiting = [value for value in waiting if id(value) not in seen]
    return False
