"""Objects whose C code calls a function that they hold."""

import contextlib
import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture.python.guards import Source
from thunder_amp._capture.python.literals import MISSING, concrete, is_literal
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import is_interpreted_class
from thunder_amp._capture.python.reach import holds_fakes, may_reach_fakes
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import leaves
from thunder_amp._state import AutocastState
from thunder_amp._unobserved import real_tensors

_DISPATCH = functools.singledispatch(print).dispatch.__code__


class Callables:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards, self._attributes = machine, machine.guards, machine.attributes

    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        kind = type(fn)
        if kind is functools.partial:
            return functools.partial(self._partial, fn)
        if kind is functools._lru_cache_wrapper:
            return functools.partial(self._cached, fn)
        if fn is functools._lru_cache_wrapper:
            return self._make_cached
        if fn is getattr(operator, "call", MISSING):  # Python 3.10 has none
            return self._machine.call
        if kind is types.FunctionType and fn.__code__ is _DISPATCH and (source := self._guards.source(fn)):
            return functools.partial(self._dispatch, source)
        if kind.__name__.endswith("GenericAlias") and _is_class_to_interpret(getattr(fn, "__origin__", None)):
            return functools.partial(self._construct_generic, fn)
        if kind is weakref.ref:
            return functools.partial(self._dereference, fn)
        if kind.__name__.endswith("FunctionWrapper") and hasattr(fn, "_self_wrapper"):
            return functools.partial(self._wrapt, fn)
        if kind in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            return functools.partial(self._getter, fn)
        return None

    def _partial(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._machine.call
        target, bound, keywords = (self._attributes.get(fn, name) for name in ("func", "args", "keywords"))
        return call(target, *call(tuple, bound), *args, **{**call(dict, keywords), **kwargs})

    def _wrapt(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function decorated with wrapt, as NeMo's are."""
        enabled = fn._self_enabled
        for part in (fn._self_wrapper, getattr(fn.__wrapped__, "__func__", fn.__wrapped__)):
            self._guards.adopt(part, fn.__name__)
        if enabled is not None and not (self._machine.call(enabled) if callable(enabled) else enabled):
            return self._machine.call(fn.__wrapped__, *args, **kwargs)
        return self._machine.call(fn._self_wrapper, fn.__wrapped__, fn._self_instance, args, kwargs)

    def _getter(self, fn: Any, obj: Any) -> Any:
        if (source := self._guards.source(fn)) is not None:
            self._guards.pin(source)
        maker, keys = fn.__reduce__()[:2]
        if type(fn) is operator.methodcaller:
            name, *args = getattr(maker, "args", keys)  # with keywords, the maker is a partial
            kwargs = getattr(maker, "keywords", {})
            return self._machine.call(self._attributes.get(obj, name), *args, **kwargs)
        if type(fn) is operator.itemgetter:
            values = [self._machine.call(operator.getitem, obj, key) for key in keys]
        else:
            values = [functools.reduce(self._attributes.get, key.split("."), obj) for key in keys]
        return values[0] if len(values) == 1 else tuple(values)

    def _make_cached(self, *args: Any) -> Any:
        cached: Any = functools._lru_cache_wrapper(*args)
        self._machine.created[id(cached)] = cached
        return cached

    def _cached(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function under `lru_cache` runs for real. Its cache must never come to hold a fake tensor."""
        arguments = list(leaves((args, kwargs)))
        if id(fn) in self._machine.created:  # its cache does not outlive the call
            return self._machine.call(fn.__wrapped__, *args, **kwargs)
        if any(isinstance(x, torch.Tensor) or holds_fakes(x, self._guards) for x in arguments):
            self._guards.adopt(fn.__wrapped__, fn.__name__)
            return self._machine.call(fn.__wrapped__, *args, **kwargs)
        self._guards.escape((args, kwargs), pin=True)
        for value in (*args, *kwargs.values()):
            if type(value).__hash__ is object.__hash__ and (source := self._guards.source(value)) is not None:
                self._guards.pin(source)
        if self._has_stored_fakes() and may_reach_fakes(fn.__wrapped__, arguments):
            raise UnsupportedError(f"{fn.__name__} is under lru_cache, and may read what this call has stored.")
        ask: Callable[[], Any] = functools.partial(fn, *concrete(args), **concrete(kwargs))
        with real_tensors():
            result = ask()
        if holds_fakes(result, self._guards):
            fn.cache_clear()
            raise UnsupportedError(f"{fn.__name__} keeps a tensor that is computed in this call, in its lru_cache.")
        # The guard asks again, since the cache may have been cleared.
        if not is_literal(result):
            ask = functools.partial(_call_in, AutocastState.read(), torch.is_grad_enabled(), ask)
        return self._guards.read(f"{self._guards.constant(ask)}()", result, f"{fn.__name__}()")

    def _has_stored_fakes(self) -> bool:
        return holds_fakes([effect.args for effect in self._machine.effects.log], self._guards)

    def _construct_generic(self, alias: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`Box[int](...)`."""
        if (source := self._guards.source(alias)) is not None:
            self._guards.pin(source)
        obj = self._machine.call(alias.__origin__, *args, **kwargs)
        with contextlib.suppress(AttributeError):
            self._attributes.set(obj, "__orig_class__", alias)
        return obj

    def _dispatch(self, dispatch: Source, cls: type) -> Any:
        """What a `singledispatch` function runs for this class. The guard asks again."""
        code = f"{dispatch.variable}({self._guards.constant(cls)})"
        return self._guards.read(code, dispatch.value(cls), f"the function registered for {cls.__name__}", pin=True)

    def _dereference(self, reference: weakref.ref[Any]) -> Any:
        if (source := self._guards.source(reference)) is None:
            return reference()
        return self._guards.read(f"{source.variable}()", reference(), f"{source.path}()")


def _is_class_to_interpret(value: Any) -> bool:
    return isinstance(value, type) and is_interpreted_class(value)


def _call_in(autocast: AutocastState, grad_enabled: bool, ask: Callable[[], Any]) -> Any:
    with autocast.applied(), torch.set_grad_enabled(grad_enabled):
        return ask()
