"""Single facts about a container from outside. Their guards cost the same however much else it holds."""

import itertools
import operator
from collections import deque
from collections.abc import Iterator
from typing import Any

from thunder_amp._capture.python.guards import Guards, Source
from thunder_amp._capture.python.journal import base_container
from thunder_amp._capture.python.watch import items_of

# An iteration over more items than this is guarded as it goes, for as many, and only then as a whole.
FEW_ITEMS = 64


def untouched(guards: Guards, container: Any) -> Source | None:
    """The source of a container of which single facts can be guarded, in place of all its contents."""
    if (source := guards.source(container)) is not None:
        guards.watch.note(source.path, items_of, container)
    return source if source is not None and source.journal is None and not source.contents_guarded else None


def _method_code(guards: Guards, source: Source, name: str, *arguments: str) -> str:
    """A call of the built-in container's own method."""
    method = guards.constant(getattr(base_container(source.value), name))
    return f"{method}({', '.join((source.variable, *arguments))})"


def element(guards: Guards, source: Source, index: int | slice, *, may_vary: bool = False) -> Any:
    """`sequence[index]`, which must exist."""
    value = base_container(source.value).__getitem__(source.value, index)
    code, path = _method_code(guards, source, "__getitem__", guards.constant(index)), f"{source.path}[{index}]"
    if type(index) is int:
        return guards.read(code, value, path, may_vary=may_vary)
    items = list(value)
    guards.contents(guards.alias(f"list({code})", items, path))
    return value


def contains(guards: Guards, source: Source, literal: Any) -> bool:
    found: bool = base_container(source.value).__contains__(source.value, literal)
    code = _method_code(guards, source, "__contains__", guards.constant(literal))
    guards.require(f"{code} is {found}", f"{source.path} {'no longer' if found else 'now'} holds {literal!r:.60}")
    return found


def length(guards: Guards, container: Any) -> Any:
    source, base = guards.source(container), base_container(container)
    if source is None:
        return base.__len__(container)
    guards.watch.note(f"len({source.path})", base.__len__, container)
    growth = 0 if source.journal is None else source.journal.growth()
    if growth is None or source.contents_guarded:
        guards.contents(source)
        return base.__len__(container)
    if source.length is None:
        code = _method_code(guards, source, "__len__")
        source.length = guards.read(code, base.__len__(container), f"len({source.path})", may_vary=True)
    return source.length + growth


def is_filled(guards: Guards, container: Any) -> bool:
    if (source := untouched(guards, container)) is None:
        return bool(length(guards, container))
    if container:
        guards.require(source.variable, f"{source.path} is now empty")
        return True
    guards.require(f"not {source.variable}", f"{source.path} is no longer empty")
    return False


def _item_at(container: Any, index: int) -> Any:
    return next(itertools.islice(container, index, None))


class Items(Iterator[Any]):
    """Iterates over a long container, of which the function may want only the first items."""

    def __init__(self, guards: Guards, source: Source) -> None:
        self._guards, self._source, self._items, self._index = guards, source, iter(source.value), 0

    def __length_hint__(self) -> int:
        return operator.length_hint(self._items)

    def __next__(self) -> Any:
        guards, source = self._guards, self._source
        if self._index >= FEW_ITEMS or untouched(guards, source.value) is None:
            guards.contents(source)
            return next(self._items)
        code, path = f"{guards.constant(_item_at)}({source.variable}, {self._index})", f"{source.path}[{self._index}]"
        self._index += 1
        return guards.read(code, next(self._items), path)


def suffice_for_write(guards: Guards, source: Source, name: str, args: tuple[Any, ...]) -> bool:
    """Guard a write to one place of a sequence by that place alone, if that can be done."""
    container, journal = source.value, source.journal
    if source.contents_guarded or type(container) not in (list, deque) or getattr(container, "maxlen", None):
        return False
    places = {"__setitem__": args[:1], "pop": args or (-1,), "popleft": (0,)}.get(name, ())
    if len(places) != 1 or type(index := places[0]) is not int or not -len(container) <= index < len(container):
        return False
    if journal is not None and (index < 0 or journal.growth() is None):  # the place may hold something else by now
        return False
    if name == "__setitem__":
        guards.require(f"len({source.variable}) > {max(index, -index - 1)}", f"{source.path} is now too short")
    else:
        element(guards, source, index)
    return True
