"""Python's rules for binary operators and comparisons, followed so that the methods which they call are interpreted."""

import operator
from typing import TYPE_CHECKING, Any

import torch

from thunder_amp._capture.python import floats, symbols
from thunder_amp._capture.python.attributes import find
from thunder_amp._capture.python.journal import CONTAINERS
from thunder_amp._capture.python.literals import MISSING, concrete

if TYPE_CHECKING:
    from thunder_amp._capture.python.machine import Machine

_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def operate(machine: "Machine", name: str, left: Any, right: Any) -> Any:
    """The operator is named as in the `operator` module."""
    attributes, plain = machine.attributes, name.removeprefix("i")
    if symbols.involves_symbol(left, right):
        return symbols.operate(plain, left, right)
    if plain == "mod" and type(left) is str:
        machine.guards.escape(right, pin=True)
        return left % concrete(right)
    if name == "ne" and find(type(left), "__ne__")[1] is object and attributes.special(left, "__eq__"):
        return not machine.call(bool, operate(machine, "eq", left, right))
    is_in_place = name != plain
    reflected = f"__{_REFLECTED.get(name, 'r' + plain)}__"
    attempts = [(left, f"__{plain}__", right), (right, reflected, left)]
    if _right_goes_first(type(left), type(right), reflected, is_comparison=name in _REFLECTED):
        attempts.reverse()
    if is_in_place:
        attempts.insert(0, (left, f"__{name}__", right))
    changes_container = is_in_place and isinstance(left, CONTAINERS) and hasattr(type(left), f"__{name}__")
    if changes_container or any(attributes.special(obj, method) for obj, method, _ in attempts):
        for obj, method, other in attempts:
            if (found := attributes.of_class(type(obj), method)) is not MISSING:
                if (result := machine.call(found, obj, other)) is not NotImplemented:
                    return result
    return _natively(machine, name, left, right)


def _right_goes_first(left: type, right: type, reflected: str, is_comparison: bool) -> bool:
    """A subclass is asked before its base. In arithmetic, only if it has a reflected method of its own."""
    is_subclass = left in right.__mro__[1:]
    return is_subclass and (is_comparison or find(right, reflected)[0] is not find(left, reflected)[0])


def _natively(machine: "Machine", name: str, left: Any, right: Any) -> Any:
    if not any(isinstance(x, (torch.Tensor, *CONTAINERS)) for x in (left, right)):  # an array, say
        left, right = floats.fixed(left), floats.fixed(right)
    for value in (left, right):
        if not isinstance(value, torch.Tensor):
            machine.guards.escape(value, pin=name in _REFLECTED or not isinstance(value, CONTAINERS))
    return machine.guards.arrays.call(getattr(operator, f"__{name}__"), (left, right), {})
