"""Lengths, items and iterators."""

import bisect
import collections
import contextlib
import functools
import heapq
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thunder_amp._capture.python import facts, polyfills
from thunder_amp._capture.python.attributes import find
from thunder_amp._capture.python.journal import CONTAINERS
from thunder_amp._capture.python.literals import MISSING, concrete, is_literal
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import is_interpreted
from thunder_amp._errors import unguardable

_LIST_WRITERS = (
    heapq.heappush,
    heapq.heappop,
    heapq.heapify,
    heapq.heapreplace,
    heapq.heappushpop,
    bisect.insort_left,
    bisect.insort_right,
)
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)


class Iteration:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards, self._attributes = machine, machine.guards, machine.attributes

    def table(self) -> dict[Any, Lookaside]:
        return {
            bool: self._truth,
            operator.truth: self._truth,
            operator.not_: lambda value: not self._truth(value),
            len: self._len,
            iter: self._iter,
            next: self._next,
            reversed: self._reversed,
            tuple: functools.partial(self._collect, tuple),
            list: functools.partial(self._collect, list),
            dict: self._dict,
            operator.contains: self._contains,
            operator.getitem: self._getitem,
            operator.setitem: lambda obj, key, value: self._special(obj, "__setitem__", key, value),
            operator.delitem: lambda obj, key: self._special(obj, "__delitem__", key),
            collections._count_elements: self._machine.callback(polyfills.count_elements),  # type: ignore[attr-defined]
            **{fn: functools.partial(self._write_list, fn) for fn in _LIST_WRITERS},
        }

    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        if type(fn) is types.WrapperDescriptorType and fn.__name__ == "__next__":
            return self._machine.advance
        if type(fn) is types.FunctionType and args and issubclass(type(args[0]), _WEAK_CONTAINERS):
            self._refuse_weak_container(args[0])
        return None

    def _refuse_weak_container(self, value: Any) -> None:
        if (source := self._guards.source(value)) is not None:
            raise unguardable(f"the items of {source.path}, a {type(value).__name__}")

    def _special(self, obj: Any, name: str, *args: Any) -> Any:
        method = self._attributes.special(obj, name) or find(type(obj), name)[0]
        if method is MISSING or isinstance(obj, torch.Tensor):
            return self._machine.natively(getattr(operator, name), (obj, *args), {})
        return self._machine.call(method, obj, *args)

    def _truth(self, value: Any = False) -> bool:
        if type(value) is bool:
            return value
        if (method := self._attributes.special(value, "__bool__")) is not None:
            return bool(self._machine.call(method, value))
        if self._attributes.special(value, "__len__") is not None:
            return bool(self._len(value))
        if isinstance(value, CONTAINERS) and not hasattr(type(value), "__bool__"):
            return facts.is_filled(self._guards, value)
        if hasattr(type(value), "__len__") or hasattr(type(value), "__bool__"):
            self._machine.reveal(value)
        return bool(value)

    def _len(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim:
            return value.shape[0]  # len() would fix a symbolic size
        if type(value) is np.ndarray and value.ndim:
            return self._attributes.get(value, "shape")[0]
        if (method := self._attributes.special(value, "__len__")) is not None:
            return self._machine.call(method, value)
        if isinstance(value, CONTAINERS):
            return facts.length(self._guards, value)
        if isinstance(value, _WEAK_CONTAINERS):
            self._refuse_weak_container(value)
        self._machine.reveal(value)
        return len(value)

    def _iter(self, value: Any, *sentinel: Any) -> Any:
        return iter(self._machine.callback(value), *sentinel) if sentinel else self._machine.iterate(value)

    def _next(self, iterator: Any, *default: Any) -> Any:
        try:
            return self._machine.advance(iterator)
        except StopIteration:
            if default:
                return default[0]
            raise

    def _reversed(self, value: Any) -> Any:
        if (method := self._attributes.special(value, "__reversed__")) is not None:
            return self._machine.call(method, value)
        if find(type(value), "__reversed__")[0] is MISSING and self._attributes.special(value, "__getitem__"):
            return self._machine.call(polyfills.iterate_backwards, value)
        self._machine.reveal(value)
        return reversed(value)

    def _collect(self, kind: type, iterable: Any = ()) -> Any:
        if type(iterable) in CONTAINERS:
            self._machine.reveal(iterable)
            return kind(iterable)
        return kind(self._machine.watched(self._machine.iterate(iterable)))

    def _dict(self, source: Any = (), /, **more: Any) -> dict[Any, Any]:
        if isinstance(source, dict) and self._attributes.special(source, "__iter__") is None:
            self._machine.reveal(source)
            return {**dict(dict.items(source) if type(source) is dict else source.items()), **more}
        if hasattr(type(source), "keys"):
            return {**self._machine.call(polyfills.mapping_to_dict, source), **more}
        pairs = [self._collect(tuple, pair) for pair in self._collect(list, source)]
        for pair in pairs:
            self._guards.hashed(pair[:1])
        return dict(pairs, **more)

    def _contains(self, container: Any, item: Any) -> bool:
        if find(type(container), "__contains__")[0] is MISSING:
            return bool(self._machine.call(polyfills.search, container, item))
        return self._truth(self._special(container, "__contains__", item))

    def _getitem(self, obj: Any, key: Any) -> Any:
        if (method := self._attributes.special(obj, "__getitem__")) is not None:  # for a class, its metaclass's
            return self._machine.call(method, obj, key)
        if isinstance(obj, type) and is_interpreted(getattr(find(obj, "__class_getitem__")[0], "__func__", None)):
            return self._machine.call(self._attributes.get(obj, "__class_getitem__"), key)
        if isinstance(obj, type) or is_literal(obj):
            return self._machine.natively(operator.getitem, (obj, key), {})
        if type(obj) is np.ndarray and obj.dtype.kind in "biufc" and is_literal(key := concrete(key)):
            if (source := self._guards.source(obj)) is not None and not source.contents_guarded:
                with contextlib.suppress(IndexError):  # that takes the guards of the whole
                    return self._guards.part_of_array(source, key)
        return self._special(obj, "__getitem__", key)

    def _write_list(self, fn: Callable[..., Any], items: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (source := self._guards.source(items)) is None:
            return self._machine.natively(fn, (items, *args), kwargs)
        self._guards.escape((items, args), pin=True)
        changed = list(items)
        result = self._machine.natively(fn, (changed, *args), kwargs)
        self._machine.effects.mutate(source, list.__setitem__, (slice(None), changed), {})
        return result
