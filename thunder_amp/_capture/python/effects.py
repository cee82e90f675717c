"""Writes to objects from outside the function: made while tracing, undone after it, and replayed by each call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from thunder_amp._capture.python.guards import MISSING, Guards, Source, base_container


@dataclass
class Effect:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


class Effects:
    def __init__(self, guards: Guards) -> None:
        self.log: list[Effect] = []
        self.record: Callable[[Effect], None] = self.log.append
        self._guards = guards
        self._undo: list[Callable[[], Any]] = []
        self._last_store: dict[tuple[int, Any], Effect] = {}

    def _remember(self, source: Source) -> None:
        if source.original is None:
            base = base_container(source.value)
            source.original = base(base.items(source.value) if issubclass(base, dict) else base.__iter__(source.value))

    def store(self, container: Any, key: Any, value: Any) -> None:
        """`container[key] = value` for a dict, without calling a subclass's methods. MISSING deletes."""
        base = base_container(container)
        source = self._guards.source(container)
        if source is not None:
            if value is MISSING:
                self._guards.item(container, key)
            self._remember(source)
        old = dict.get(container, key, MISSING)
        effect = (
            Effect(base.__delitem__, (container, key))
            if value is MISSING
            else Effect(base.__setitem__, (container, key, value))
        )
        effect.fn(*effect.args)
        if source is None:
            return
        source.written.add(key)
        self._undo.append(
            lambda: base.pop(container, key, None) if old is MISSING else base.__setitem__(container, key, old)
        )
        # A value that is overwritten need not be computed.
        earlier = self._last_store.pop((id(container), key), None)
        if earlier is not None and value is not MISSING:
            earlier.args = (container, key, None)
        if value is not MISSING:
            self._last_store[id(container), key] = effect
        self.record(effect)

    def mutate(self, source: Source, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method of a built-in container that changes it."""
        container, base = source.value, base_container(source.value)
        self._remember(source)
        self._last_store.clear()
        before = list(base.items(container) if issubclass(base, dict) else base.__iter__(container))

        def restore() -> None:
            base.clear(container)
            if issubclass(base, dict):
                for key, value in before:
                    base.__setitem__(container, key, value)
            else:
                (base.update if base is set else base.extend)(container, before)

        self._undo.append(restore)
        result = method(container, *args, **kwargs)
        self.record(Effect(method, (container, *args), kwargs))
        return result

    def set_attribute(self, setter: Callable[..., Any], obj: Any, name: str, value: Any, old: Any) -> None:
        """Set what lies in no `__dict__`: a slot, a cell's contents, an attribute of a class."""
        setter(obj, name, value)
        if (source := self._guards.source(obj)) is not None:
            source.written.add(name)
            self._guards.identity_matters(obj)
            self._undo.append(lambda: delattr(obj, name) if old is MISSING else setter(obj, name, old))
            self.record(Effect(setter, (obj, name, value)))

    def call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], undo: Callable[[], Any]
    ) -> None:
        """Call a function that changes the process's state."""
        fn(*args, **kwargs)
        self._undo.append(undo)
        self.record(Effect(fn, args, kwargs))

    def end_forward(self, record: Callable[[Effect], None]) -> None:
        """Later writes are the backward's, and go to `record`."""
        self._last_store.clear()
        self.record = record

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
