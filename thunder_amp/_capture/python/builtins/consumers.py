"""Built-ins that look into the items which they take from an iterable, which nothing else would guard."""

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, ItemsView, Iterator
from typing import Any

from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine

_FILTERS = (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)


class Consumers:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._truth = machine.callback(bool)

    def table(self) -> dict[Any, Lookaside]:
        return {
            any: lambda iterable: any(map(self._truth, self._items(iterable))),
            all: lambda iterable: all(map(self._truth, self._items(iterable))),
            **{fn: functools.partial(self._filter, fn) for fn in _FILTERS},
            sorted: self._sorted,
            math.prod: self._product,
            itertools.accumulate: self._accumulate,
            itertools.groupby: self._groupby,
            itertools.starmap: self._starmap,
        }

    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        """Class methods, which each look-up makes afresh."""
        if type(fn) is not types.BuiltinFunctionType or not isinstance(fn.__self__, type):
            return None
        if fn.__self__ is itertools.chain and fn.__name__ == "from_iterable":
            return lambda iterables: fn(map(self._items, self._items(iterables)))
        if issubclass(fn.__self__, dict) and fn.__name__ == "fromkeys":
            return functools.partial(self._from_keys, fn)
        return None

    def _items(self, iterable: Any) -> Any:
        return self._machine.watched(self._machine.iterate(iterable))

    def _filter(self, fn: Callable[..., Any], predicate: Any, iterable: Any, /) -> Any:
        ask = self._truth if predicate is None else self._machine.callback(predicate)
        return fn(lambda item: self._truth(ask(item)), self._items(iterable))

    def _sorted(self, iterable: Any, /, **kwargs: Any) -> Any:
        if isinstance(iterable, ItemsView) and kwargs.get("key") is None:  # its values are never compared
            kwargs["key"] = operator.itemgetter(0)
        items = self._machine.call(list, iterable)
        self._machine.call(list.sort, items, **kwargs)
        return items

    def _product(self, iterable: Any, /, **kwargs: Any) -> Any:
        return self._machine.natively(math.prod, (self._machine.call(list, iterable),), kwargs)

    def _accumulate(self, iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
        combine = self._machine.callback(operator.add if func is None else func)
        return itertools.accumulate(self._items(iterable), combine, initial=initial)

    def _groupby(self, iterable: Any, key: Any = None) -> Iterator[Any]:
        keywords = self._machine.with_watched_key({"key": (lambda item: item) if key is None else key})
        return itertools.groupby(self._items(iterable), **keywords)

    def _starmap(self, fn: Any, iterable: Any, /) -> Iterator[Any]:
        return itertools.starmap(self._machine.callback(fn), map(self._items, self._items(iterable)))

    def _from_keys(self, fn: Callable[..., Any], iterable: Any, *args: Any, **kwargs: Any) -> Any:
        keys = self._machine.call(tuple, iterable)
        self._machine.guards.hashed(keys)
        return self._machine.natively(fn, (keys, *args), kwargs)
