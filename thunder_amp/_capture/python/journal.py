"""The writes that tracing makes to one container of the user's, and how to take them back."""

import operator
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

from thunder_amp._capture.python.literals import MISSING

CONTAINERS = (list, tuple, dict, set, frozenset, deque)


def base_container(value: Any) -> Any:
    """The built-in type that stores the items of `value`."""
    return next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(value, kind))


def copy_of(container: Any) -> Any:
    base = base_container(container)
    if base is deque:
        return deque(deque.__iter__(container), container.maxlen)
    return base(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def has_same_items(container: Any, copy: Any) -> bool:
    base = base_container(container)
    if base.__len__(container) != len(copy):
        return False
    if base is set:
        return bool(set.__eq__(container, copy))
    views = (base.__iter__, base.values) if issubclass(base, dict) else (base.__iter__,)
    return all(all(map(operator.is_, view(container), view(copy))) for view in views)


class Journal:
    """Other threads may use the container meanwhile. What they do is kept, and they see as little as can be."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.original: Any = None  # a copy from before the first write that was really made
        self._ours: Any = None  # a copy that gets our writes only
        self._waiting: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def write(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.catch_up()
        if self.original is None:
            self.original, self._ours = copy_of(self._container), copy_of(self._container)
        result = method(self._container, *args, **kwargs)
        if not isinstance(self._ours, getattr(method, "__objclass__", object)) or method is set.pop:
            self._ours = copy_of(self._container)
            return result
        try:
            method(self._ours, *args, **kwargs)
        except (LookupError, ValueError):  # it took what another thread had put in
            self._ours = copy_of(self._container)
        return result

    def note_write(self, before: Any) -> None:
        """Native code has made one, into what held the items `before`."""
        if self.original is None:
            self.original = before
        self._ours = copy_of(self._container)

    def write_when_read(self, method: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._waiting.append((method, args))

    def growth(self) -> int | None:
        """By how much our writes make it longer, if they only append and that does not depend on its contents."""
        container = self._container
        if self.original is not None or not isinstance(container, (list, deque)) or getattr(container, "maxlen", None):
            return None
        if any(method.__name__.endswith("left") for method, _ in self._waiting):
            return None
        return sum(1 if method.__name__ == "append" else len(args[0]) for method, args in self._waiting)

    def catch_up(self) -> None:
        """The container is about to be read."""
        waiting, self._waiting = self._waiting, []
        for method, args in waiting:
            self.write(method, args, {})

    def undo(self) -> None:
        self._waiting.clear()
        if self.original is None:
            return
        if isinstance(self._container, dict):
            self._undo_in_dict()
        elif isinstance(self._container, set):
            set.difference_update(self._container, self._ours - self.original)
            set.update(self._container, self.original - self._ours)
        else:
            self._undo_in_sequence()
        self.original = self._ours = None

    def _undo_in_dict(self) -> None:
        container, base = self._container, base_container(self._container)
        for key in self._ours.keys() - self.original.keys():
            base.pop(container, key, None)
        for key, value in self.original.items():
            if self._ours.get(key, MISSING) is not value:
                base.__setitem__(container, key, value)
        keys = [key for key in self.original if dict.__contains__(container, key)]
        keys += [key for key in list(base.__iter__(container)) if key not in self.original]
        now = list(base.__iter__(container))
        first_moved = next((index for index, (x, y) in enumerate(zip(keys, now, strict=False)) if x is not y), None)
        for key in () if first_moved is None else keys[first_moved:]:
            base.__setitem__(container, key, base.pop(container, key))

    def _undo_in_sequence(self) -> None:
        container, base = self._container, base_container(self._container)
        ours, theirs = Counter(map(id, self._ours)), []
        now = list(base.__iter__(container))
        for item in now:
            ours[id(item)] -= 1
            if ours[id(item)] < 0:
                theirs.append(item)
        if base is list:
            list.__setitem__(container, slice(len(now)), [*self.original, *theirs])
        else:
            base.clear(container)
            base.extend(container, [*self.original, *theirs])
