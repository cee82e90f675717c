"""The methods of lists, dicts and sets from outside the function: which of them read, and which write."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_amp._capture.python import facts
from thunder_amp._capture.python.guards import Guards, Source
from thunder_amp._capture.python.journal import base_container
from thunder_amp._capture.python.literals import MISSING, is_literal

if TYPE_CHECKING:
    from thunder_amp._capture.python.machine import Machine

# These write without reading, so a log that only grows need not be guarded.
_ADDITIONS = {"append", "appendleft", "add", "extend", "extendleft", "__iadd__"}
_BLIND_WRITES = _ADDITIONS | {"clear"}
_WRITES = _BLIND_WRITES | {
    *("insert", "pop", "popleft", "popitem", "remove", "discard", "reverse", "rotate", "sort", "move_to_end", "update"),
    *("difference_update", "intersection_update", "symmetric_difference_update", "__init__"),
    *("__setitem__", "__delitem__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"),
}
_TAKE_ITERABLES = {
    *("extend", "extendleft", "__iadd__", "update", "__init__", "__ior__", "union"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
}
_SEQUENCES = (list, tuple, deque)
_SET_OPERATORS = {"__ior__", "__iand__", "__isub__", "__ixor__"}
_COMPARE_ITEMS = {"__contains__", "index", "count", "remove", "add", "discard", "__eq__", "__ne__", "__repr__"}


def call_method(
    machine: "Machine", method: Callable[..., Any], container: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name, guards = method.__name__, machine.guards
    if name == "__getattribute__":
        return machine.attributes.get_plainly(container, *args)
    if isinstance(container, dict) and (keyed := _BY_KEY.get(name)) is not None and args and not kwargs:
        guards.hashed(args[0])
        return keyed(machine, container, *args)
    source = guards.source(container)
    if len(args) == 1 and (untouched := facts.untouched(guards, container)) is not None:
        if (answer := _read_one(guards, untouched, name, args[0])) is not MISSING:
            return answer
    # A write is replayed later, so it gets a copy of the items that its argument has now.
    if name in _SET_OPERATORS and isinstance(container, set):
        if not isinstance(args[0], (set, frozenset)):
            return NotImplemented
        args = (machine.call(set, args[0]),)
    elif name == "__setitem__" and type(args[0]) is slice:
        args = (args[0], machine.call(list, args[1]))
    elif name in _TAKE_ITERABLES:
        as_mapping = isinstance(container, dict)
        args = tuple(machine.call(dict if as_mapping else list, arg) for arg in args)
        if isinstance(container, (set, frozenset)):
            guards.hashed(tuple(item for items in args for item in items))
        if source is not None and as_mapping:
            for key, value in dict(*args, **kwargs).items():
                machine.effects.store(container, key, value)
            return container if name == "__ior__" else None
    elif name == "sort":
        kwargs = machine.with_watched_key(kwargs)
        if kwargs.get("key") is None:
            guards.escape(container, pin=True)
    elif name in _COMPARE_ITEMS:
        for value in args if name == "add" else (container, *args):
            guards.escape(value, pin=name.startswith("__") and not isinstance(container, (set, frozenset)))
        for value in (*args, *(() if name == "add" or isinstance(container, dict) else container)):
            if not is_literal(value):
                guards.identity_matters(value)
    elif name not in ("append", "appendleft", "insert", "__setitem__"):
        for value in args:
            machine.reveal(value)
    if source is None:
        return method(container, *args, **kwargs)
    if name in _ADDITIONS and len(args) == 1:
        machine.effects.add(source, method, args[0])
        return container if name == "__iadd__" else None
    if name not in _BLIND_WRITES and not facts.suffice_for_write(guards, source, name, args):
        guards.contents(source)
    if name not in _WRITES:
        return method(container, *args, **kwargs)
    if name == "sort":  # its key must not run again
        return machine.effects.mutate(source, list.__setitem__, (slice(None), sorted(container, **kwargs)), {})
    if name == "clear":
        source.contents_guarded = True  # nothing that it held can be read any more
    if name == "pop":
        args = tuple(int(x) if isinstance(x, torch.SymInt) else x for x in args)
    return machine.effects.mutate(source, method, args, kwargs)


def _read_one(guards: Guards, source: Source, name: str, key: Any) -> Any:
    """An item, a slice or a test of membership, guarded by itself. MISSING if it is none of those."""
    container = source.value
    if name == "__getitem__" and type(key) is slice and is_literal(key) and isinstance(container, (list, tuple)):
        return facts.element(guards, source, key)
    if name == "__getitem__" and type(key) in (int, torch.SymInt) and isinstance(container, _SEQUENCES):
        length = base_container(container).__len__(container)
        return facts.element(guards, source, int(key), may_vary=True) if -length <= key < length else MISSING
    if name == "__contains__" and is_literal(key):
        items = base_container(container).__iter__(container)
        if isinstance(container, (set, frozenset)) or all(map(is_literal, items)):
            return facts.contains(guards, source, key)
    return MISSING


def _get(machine: "Machine", container: dict[Any, Any], key: Any, default: Any = None) -> Any:
    value = machine.guards.item(container, key)
    return default if value is MISSING else value


def _getitem(machine: "Machine", container: dict[Any, Any], key: Any) -> Any:
    if (value := machine.guards.item(container, key)) is not MISSING:
        return value
    if (missing := machine.attributes.special(container, "__missing__")) is not None:
        return machine.call(missing, container, key)
    if hasattr(type(container), "__missing__") and (factory := machine.attributes.get(container, "default_factory")):
        return _setdefault(machine, container, key, machine.call(factory))
    raise KeyError(key)


def _setdefault(machine: "Machine", container: dict[Any, Any], key: Any, default: Any = None) -> Any:
    if machine.guards.item(container, key) is MISSING:
        machine.effects.store(container, key, default)
    return machine.guards.item(container, key)


def _pop(machine: "Machine", container: dict[Any, Any], key: Any, *default: Any) -> Any:
    if (value := machine.guards.item(container, key)) is not MISSING:
        machine.effects.store(container, key, MISSING)
        return value
    if not default:
        raise KeyError(key)
    return default[0]


def _delitem(machine: "Machine", container: dict[Any, Any], key: Any) -> None:
    _pop(machine, container, key)


_BY_KEY: dict[str, Callable[..., Any]] = {
    "get": _get,
    "__getitem__": _getitem,
    "__contains__": lambda machine, container, key: machine.guards.item(container, key) is not MISSING,
    "__setitem__": lambda machine, container, key, value: machine.effects.store(container, key, value),
    "__delitem__": _delitem,
    "setdefault": _setdefault,
    "pop": _pop,
}
