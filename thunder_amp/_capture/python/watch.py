"""What a custom backward reads from outside. The guards check it before the forward, and eager reads it much later."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder_amp._capture.python.journal import base_container
from thunder_amp._capture.python.literals import is_literal, same

Read = tuple[Any, ...]  # how the user would reach a value, a function that reads it, and that function's arguments


def _is_code(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, (types.ModuleType, types.BuiltinFunctionType, type)) or hasattr(kind, "__get__")


def items_of(container: Any) -> list[Any]:
    values = dict.values(container) if isinstance(container, dict) else ()
    return [*base_container(container).__iter__(container), *values]


class Watch:
    def __init__(self) -> None:
        self.reads: dict[str, Read] = {}
        self._is_on = False

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        outer, self._is_on = self._is_on, True
        try:
            yield
        finally:
            self._is_on = outer

    def note(self, path: str, read: Callable[..., Any], *args: Any) -> None:
        if self._is_on and not _is_code(read(*args)):
            self.reads[f"{id(args[0])} {path}"] = path, read, *args


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (is_literal(old) and same(old, new))


class Readings:
    """The values that one call's forward left."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self._reads = reads
        self._values = [read(*args) for _, read, *args in reads]

    def changed(self) -> str | None:
        """The path of one that is different now."""
        for (path, read, *args), old in zip(self._reads, self._values, strict=True):
            olds, news = (old, read(*args)) if read is items_of else ([old], [read(*args)])
            if len(olds) != len(news) or not all(map(_is_same, olds, news)):
                return str(path)
        return None
