"""Writes to objects from outside the function: made while tracing, undone after it, and replayed by each call."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from thunder_amp._capture.python.guards import Guards, Source
from thunder_amp._capture.python.journal import Journal, base_container, copy_of, has_same_items
from thunder_amp._capture.python.literals import MISSING
from thunder_amp._errors import UnsupportedError


@dataclass
class Effect:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


class Effects:
    def __init__(self, guards: Guards) -> None:
        self.log: list[Effect] = []  # the forward's
        self._guards = guards
        self._sink: Callable[[Effect], None] = self.log.append
        self._undo: list[Callable[[], Any]] = []
        self._last_store: dict[tuple[int, Any], Effect] = {}

    def record(self, effect: Effect) -> None:
        """It may read what has been stored until now, as `print` does, so none of that can be left out any more."""
        self._last_store.clear()
        self._sink(effect)

    def _journal(self, source: Source) -> Journal:
        if source.journal is None:
            source.journal = Journal(source.value)
            self._undo.append(source.journal.undo)
        return source.journal

    def store(self, container: Any, key: Any, value: Any) -> None:
        """`container[key] = value` for a dict, without calling a subclass's methods. MISSING deletes."""
        base = base_container(container)
        method, args = (base.__delitem__, (key,)) if value is MISSING else (base.__setitem__, (key, value))
        if (source := self._guards.source(container)) is None:
            method(container, *args)
            return
        if value is MISSING:
            self._guards.item(container, key)
        self._journal(source).write(method, args, {})
        source.written.add(key)
        effect = Effect(method, (container, *args))
        # A value that is overwritten need not be computed.
        earlier = self._last_store.pop((id(container), key), None)
        if earlier is not None and value is not MISSING:
            earlier.args = (container, key, None)
        if value is not MISSING:
            self._last_store[id(container), key] = effect
        self._sink(effect)

    def mutate(self, source: Source, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method of a built-in container that changes it."""
        result = self._journal(source).write(method, args, kwargs)
        self.record(Effect(method, (source.value, *args), kwargs))
        return result

    def add(self, source: Source, method: Callable[..., Any], items: Any) -> None:
        """`append` and its like. A container that the function only adds to is left alone while tracing."""
        journal = self._journal(source)
        journal.write_when_read(method, (items,))
        if source.contents_guarded:  # an iterator may be on its way through it
            journal.catch_up()
        self._sink(Effect(method, (source.value, items)))

    def set_attribute(self, setter: Callable[..., Any], obj: Any, name: str, value: Any, old: Any) -> None:
        """Set what lies in no `__dict__`: a slot, a cell's contents, an attribute of a class."""
        if (source := self._guards.source(obj)) is None:
            setter(obj, name, value)
            return
        self.call(
            setter, (obj, name, value), {}, lambda: delattr(obj, name) if old is MISSING else setter(obj, name, old)
        )
        source.written.add(name)
        self._guards.identity_matters(obj)

    def call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], undo: Callable[[], Any]
    ) -> None:
        """Call a function that changes the process's state."""
        fn(*args, **kwargs)
        self._undo.append(undo)
        self._sink(Effect(fn, args, kwargs))

    @contextlib.contextmanager
    def refusing_writes(self, values: Iterable[Any]) -> Iterator[None]:
        """Round a native call that gets `values`. A write into a container from outside would not be replayed."""
        sources = (self._guards.source(x) for x in values if isinstance(x, (list, dict, set, deque)))
        copies = [(source, copy_of(source.value)) for source in sources if source is not None]
        try:
            yield
        finally:
            written = [(source, copy) for source, copy in copies if not has_same_items(source.value, copy)]
            for source, copy in written:
                self._journal(source).note_write(copy)
            if written:
                raise UnsupportedError(f"Untraced code writes into {written[0][0].path}, which would not be repeated.")

    def undo_later(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def end_forward(self, sink: Callable[[Effect], None]) -> None:
        """Later writes are the backward's, and go to `sink`."""
        self._last_store.clear()
        self._sink = sink

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
