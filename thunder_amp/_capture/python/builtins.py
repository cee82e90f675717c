"""Lookasides for the built-ins and the standard library, where C code would call Python or read state unseen."""

import bisect
import contextvars
import functools
import heapq
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from thunder.core import interpreter

from thunder_amp._capture.python import polyfills
from thunder_amp._capture.python.attributes import find
from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.guards import CONTAINERS, MISSING
from thunder_amp._capture.python.literals import NUMBER_TYPES, concrete, is_literal
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.opcodes import ARITHMETIC
from thunder_amp._errors import USE_DYNAMO, UnsupportedError
from thunder_amp._ir import leaves
from thunder_amp._state import plain_tensors
from thunder_amp._torch.tracing import FakeTensor

_CLOCKS = (time.time, time.time_ns, time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns)
_CONVERSIONS: dict[Any, str] = {
    int: "__int__",
    float: "__float__",
    abs: "__abs__",
    hash: "__hash__",
    operator.index: "__index__",
}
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
_HARMLESS_STATE = ("_thread", "re", "builtins", "_contextvars", "numpy", "torch", "torch._C", "_struct")


class Builtins:
    def __init__(self, machine: Machine, report_unguarded: Callable[[str], None]) -> None:
        self._machine, self._guards, self._attributes = machine, machine.guards, machine.attributes
        self._report_unguarded = report_unguarded
        self._context_before: dict[contextvars.ContextVar[Any], Any] = {}
        attributes = machine.attributes
        table: dict[Any, Callable[..., Any]] = {
            getattr: self._getattr,
            hasattr: lambda obj, name: self._getattr(obj, name, MISSING) is not MISSING,
            setattr: attributes.set,
            delattr: lambda obj, name: attributes.set(obj, name, MISSING),
            vars: lambda obj: attributes.get(obj, "__dict__"),
            object.__getattribute__: attributes.get_plainly,
            object.__setattr__: attributes.set_plainly,
            object.__delattr__: lambda obj, name: attributes.set_plainly(obj, name, MISSING),
            object.__init__: lambda *_, **__: None,
            object.__new__: self._new,
            object.__reduce_ex__: self._reduce,
            type.__call__: machine.construct,
            type: self._type,
            isinstance: self._isinstance,
            issubclass: self._issubclass,
            callable: callable,
            types.CellType: types.CellType,
            types.MethodType: types.MethodType,
            types.SimpleNamespace: types.SimpleNamespace,
            functools.partial: functools.partial,
            slice: slice,
            __build_class__: __build_class__,
            super: self._super,
            globals: lambda: machine.frames.stack[-1].globals,
            locals: self._locals,
            warnings.warn: self._warn,
            sys.exc_info: self._exc_info,
            bool: self._truth,
            len: self._len,
            id: self._id,
            iter: self._iter,
            next: self._next,
            reversed: self._reversed,
            tuple: functools.partial(self._collect, tuple),
            list: functools.partial(self._collect, list),
            dict: self._dict,
            min: functools.partial(self._extreme, min, torch.sym_min),
            max: functools.partial(self._extreme, max, torch.sym_max),
            str: functools.partial(self._text, str, ("__str__", "__repr__")),
            repr: functools.partial(self._text, repr, ("__repr__",)),
            format: functools.partial(self._text, format, ("__format__", "__str__", "__repr__")),
            print: lambda *args, **kwargs: machine.effects.record(Effect(print, self._as_of_now(args), kwargs)),
            dir: self._dir,
            threading.Event.is_set: lambda event: machine.interpret(threading.Event.is_set, (event,), {}),  # type: ignore[arg-type]
            operator.delitem: lambda obj, key: self._special(obj, "__delitem__", key),
            **{getattr(operator, f"i{name}"): functools.partial(machine.operate, f"i{name}") for name in ARITHMETIC},
            **{fn: functools.partial(self._write_list, fn) for fn in _LIST_WRITERS},
            operator.is_: self._is,
            operator.contains: self._contains,
            operator.getitem: self._getitem,
            operator.setitem: lambda obj, key, value: self._special(obj, "__setitem__", key, value),
            contextvars.ContextVar.get: self._context_get,
            contextvars.ContextVar.set: self._context_set,
            os.getenv: lambda key, default=None: self._environment(key, default),
            type(os.environ).get: self._mapping_get,
            type(os.environ).__getitem__: self._environment_item,
            **{fn: functools.partial(self._convert, fn, name) for fn, name in _CONVERSIONS.items()},
            **{fn: functools.partial(self._unguardable, fn, "the clock") for fn in _CLOCKS},
            **{
                fn: functools.partial(self._unguardable, fn, fn.__name__ + "()")
                for fn in (open, input, eval, exec, os.urandom)
            },
        }
        self._table = {id(fn): (fn, lookaside) for fn, lookaside in table.items()}

    def find(self, fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if id(fn) in self._table:
            return self._table[id(fn)][1]
        kind = type(fn)
        if kind is functools.partial:
            return functools.partial(self._partial, fn)
        if kind is functools._lru_cache_wrapper:
            return functools.partial(self._cached, fn)
        if kind is weakref.ref:
            return functools.partial(self._dereference, fn)
        if kind.__name__.endswith("FunctionWrapper") and hasattr(fn, "_self_wrapper"):
            return functools.partial(self._wrapt, fn)
        if kind in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            return functools.partial(self._getter, fn)
        receiver = args[0] if args else None
        if isinstance(receiver, random.Random) or type(receiver).__module__.startswith("numpy.random"):
            if self._guards.source(receiver) is not None or receiver is random._inst:  # type: ignore[attr-defined]
                raise UnsupportedError(
                    "A random number from Python or NumPy would be drawn once and then reused. "
                    f"Draw it with torch. {USE_DYNAMO}"
                )
        elif kind is types.FunctionType and issubclass(type(receiver), _WEAK_CONTAINERS):
            source, stack = self._guards.source(receiver), self._machine.frames.stack
            if source is not None and not (stack and stack[-1].globals is vars(functools)):  # singledispatch's cache
                self._report_unguarded(f"the items of {source.path}, a {type(receiver).__name__}")
        elif kind is types.WrapperDescriptorType and fn.__name__ == "__next__":
            return self._machine.advance
        elif kind is types.MethodDescriptorType and (source := self._guards.source(receiver)) is not None:
            if not isinstance(receiver, (*CONTAINERS, type)) and fn.__objclass__.__module__ not in _HARMLESS_STATE:
                self._report_unguarded(f"the state of {source.path}, a {type(receiver).__name__} object")
        return None

    def net_context_changes(self) -> list[Effect]:
        """The context variables that the function leaves changed."""
        changed = [(variable, variable.get(MISSING), before) for variable, before in self._context_before.items()]
        return [Effect(type(variable).set, (variable, now)) for variable, now, before in changed if now is not before]

    def _special(self, obj: Any, name: str, *args: Any) -> Any:
        method = self._attributes.special(obj, name) or find(type(obj), name)[0]
        if method is MISSING or isinstance(obj, torch.Tensor):
            return self._machine.natively(getattr(operator, name), (obj, *args), {})
        return self._machine.call(method, obj, *args)

    def _as_of_now(self, value: Any) -> Any:
        """For `print`, which runs after all writes to tensors and to the function's own containers."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return value if value.requires_grad and value.is_leaf else value.clone()
        if kind not in (list, tuple, set, dict) or self._guards.source(value) is not None:
            return value
        return kind(map(self._as_of_now, value.items() if kind is dict else value))

    def _dir(self, *args: Any) -> list[str]:
        if not args:
            return sorted(self._variables())
        self._machine.reveal(self._attributes.namespace(args[0]))
        return dir(args[0])

    def _write_list(self, fn: Callable[..., Any], items: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (source := self._guards.source(items)) is None:
            return self._machine.natively(fn, (items, *args), kwargs)
        self._guards.escape((items, args), pin=True)
        changed = list(items)
        result = self._machine.natively(fn, (changed, *args), kwargs)
        self._machine.effects.mutate(source, list.__setitem__, (slice(None), changed), {})
        return result

    def _getattr(self, obj: Any, name: str, *default: Any) -> Any:
        try:
            return self._attributes.get(obj, name)
        except AttributeError:
            if default:
                return default[0]
            raise

    def _new(self, kind: type, *_: Any, **__: Any) -> Any:
        obj: Any = object.__new__(kind)
        self._machine.created[id(obj)] = obj
        return obj

    def _reduce(self, obj: Any, protocol: int) -> Any:
        """`copy` takes an object's state through this."""
        self._machine.reveal(self._attributes.namespace(obj))
        return object.__reduce_ex__(obj, protocol)

    def _type(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        if type(args[0]) is FakeTensor and self._guards.source(args[0]) is None:
            return torch.Tensor
        return NUMBER_TYPES.get(type(args[0]), type(args[0]))

    def _isinstance(self, obj: Any, kinds: Any) -> bool:
        self._guards.escape(kinds)
        for kind in kinds if type(kinds) is tuple else (kinds,):
            if (
                getattr(kind, "_is_runtime_protocol", False)
                and (namespace := self._attributes.namespace(obj)) is not None
            ):
                for name in (name for base in kind.__mro__ for name in getattr(base, "__annotations__", ())):
                    self._guards.item(namespace, name)
        return isinstance(obj, kinds) or (type(obj) in NUMBER_TYPES and issubclass(NUMBER_TYPES[type(obj)], kinds))

    def _issubclass(self, kind: type, kinds: Any) -> bool:
        self._guards.escape(kinds)
        return issubclass(kind, kinds)

    def _variables(self) -> dict[str, Any]:
        frame = self._machine.frames.stack[-1]
        cells = {*frame.code.co_cellvars, *frame.code.co_freevars}
        variables = {}
        for index, value in enumerate(frame.localsplus):
            name = frame.get_localsplus_name(index)
            if name in cells and type(value) is types.CellType:
                value = value.cell_contents if value != types.CellType() else interpreter.Py_NULL()
            if value is not interpreter.Py_NULL():
                variables[name] = value
        return variables

    def _locals(self) -> dict[str, Any]:
        frame = self._machine.frames.stack[-1]
        for cell in frame.localsplus[len(frame.localsplus) - len(frame.code.co_freevars) :]:
            if cell != types.CellType():
                self._attributes.get(cell, "cell_contents")
        return self._variables()

    def _super(self, *args: Any) -> Any:
        if args:
            return super(*args)
        variables = self._variables()
        return super(variables["__class__"], variables[self._machine.frames.stack[-1].code.co_varnames[0]])

    def _exc_info(self) -> tuple[Any, Any, Any]:
        error = self._machine.frames.runtime.exception_stack[-1]
        return (None, None, None) if error is None else (type(error), error, error.__traceback__)

    def _warn(self, message: Any, category: type[Warning] | None = None, stacklevel: int = 1, **_: Any) -> None:
        """Given once, while tracing, from the interpreted line."""
        stack = self._machine.frames.stack
        frame = stack[-min(stacklevel, len(stack))]
        namespace, line = frame.globals, frame.positions and frame.positions.lineno or 0
        registry = namespace.setdefault("__warningregistry__", {})
        warnings.warn_explicit(
            message, category or UserWarning, frame.code.co_filename, line, namespace.get("__name__"), registry
        )

    def _truth(self, value: Any = False) -> bool:
        if type(value) is bool:
            return value
        if (method := self._attributes.special(value, "__bool__")) is not None:
            return bool(self._machine.call(method, value))
        if self._attributes.special(value, "__len__") is not None:
            return bool(self._len(value))
        if hasattr(type(value), "__len__") or hasattr(type(value), "__bool__"):
            self._machine.reveal(value)
        return bool(value)

    def _len(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim:
            return value.shape[0]  # len() would fix a symbolic size
        if (method := self._attributes.special(value, "__len__")) is not None:
            return self._machine.call(method, value)
        self._machine.reveal(value)
        return len(value)

    def _id(self, value: Any) -> int:
        self._guards.identity_matters(value)
        return id(value)

    def _is(self, left: Any, right: Any) -> bool:
        if {type(left), type(right)} <= {bool, torch.SymBool}:
            return bool(left) is bool(right)
        if left is not right and type(left) is type(right) and self._guards.source(left) and self._guards.source(right):
            self._guards.identity_matters(left)
            self._guards.identity_matters(right)
        return left is right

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
        if self._attributes.special(value, "__getitem__") is not None:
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
        return dict([self._collect(tuple, pair) for pair in self._collect(list, source)], **more)

    def _extreme(self, fn: Callable[..., Any], symbolic: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and {type(arg) for arg in args} - {int} == {torch.SymInt}:
            return symbolic(*args)  # a comparison would be guarded
        if len(args) == 1:
            args = (self._collect(list, args[0]),)
        if kwargs.get("key") is not None:
            kwargs["key"] = self._machine.callback(kwargs["key"])
        self._guards.escape(args, pin=kwargs.get("key") is None)
        return fn(*args, **kwargs)

    def _convert(self, fn: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and (method := self._attributes.special(args[0], name)) is not None:
            return self._machine.call(method, args[0])
        if fn is float and args and type(args[0]) is torch.SymInt:
            return torch.sym_float(args[0])
        if fn is int and len(args) == 1 and type(args[0]) in (torch.SymInt, torch.SymFloat):
            return torch.sym_int(args[0])
        self._guards.escape(args, pin=True)
        return fn(*args, **kwargs)

    def _text(self, fn: Callable[..., str], methods: tuple[str, ...], *args: Any, **kwargs: Any) -> str:
        for name in methods if args else ():
            if (method := self._attributes.special(args[0], name)) is not None:
                return str(self._machine.call(method, args[0], *((args[1:] or ("",)) if name == "__format__" else ())))
        self._guards.escape(args, pin=True)
        return fn(*map(concrete, args), **kwargs)

    def _contains(self, container: Any, item: Any) -> bool:
        if find(type(container), "__contains__")[0] is MISSING:
            container = self._collect(list, container)
        return self._truth(self._special(container, "__contains__", item))

    def _getitem(self, obj: Any, key: Any) -> Any:
        if isinstance(obj, type) or is_literal(obj):
            return self._machine.natively(operator.getitem, (obj, key), {})
        return self._special(obj, "__getitem__", key)

    def _partial(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, bound, keywords = (self._attributes.get(fn, name) for name in ("func", "args", "keywords"))
        return self._machine.call(target, *self._collect(tuple, bound), *args, **{**self._dict(keywords), **kwargs})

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
        keys = fn.__reduce__()[1]
        if type(fn) is operator.methodcaller:
            return (
                self._machine.natively(fn, (obj,), {})
                if not keys
                else self._machine.call(self._getattr(obj, keys[0]), *keys[1:])
            )
        if type(fn) is operator.itemgetter:
            values = [self._getitem(obj, key) for key in keys]
        else:
            values = [functools.reduce(self._getattr, key.split("."), obj) for key in keys]
        return values[0] if len(values) == 1 else tuple(values)

    def _cached(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function under `lru_cache`. Its cache must never come to hold a fake tensor."""
        if any(isinstance(x, torch.Tensor) for x in leaves((args, kwargs))):
            self._guards.adopt(fn.__wrapped__, fn.__name__)
            return self._machine.call(fn.__wrapped__, *args, **kwargs)
        self._guards.escape((args, kwargs), pin=True)
        for value in (*args, *kwargs.values()):
            if type(value).__hash__ is object.__hash__ and (source := self._guards.source(value)) is not None:
                self._guards.pin(source)
        # The guard asks again, since the cache may have been cleared.
        ask = functools.partial(fn, *concrete(args), **concrete(kwargs))
        with plain_tensors():
            result = ask()
        return self._guards.read(f"{self._guards.constant(ask)}()", result, f"{fn.__name__}()")

    def _dereference(self, reference: weakref.ref[Any]) -> Any:
        source = self._guards.source(reference)
        return (
            reference()
            if source is None
            else self._guards.read(f"{source.variable}()", reference(), f"{source.path}()")
        )

    def _context_get(self, variable: contextvars.ContextVar[Any], *default: Any) -> Any:
        source, value = self._guards.source(variable), variable.get(MISSING)
        if source is not None and value is self._context_before.get(variable, value):
            code = f"{source.variable}.get({self._guards.constant(MISSING)})"
            if value is MISSING:
                self._guards.require(f"{code} is {self._guards.constant(MISSING)}", f"{source.path} is now set")
            else:
                self._guards.read(code, value, f"{source.path}.get()")
        return variable.get(*default)

    def _context_set(self, variable: contextvars.ContextVar[Any], value: Any) -> Any:
        self._context_before.setdefault(variable, variable.get(MISSING))
        return variable.set(value)

    def _environment(self, key: str, default: Any) -> Any:
        value = self._guards.read(f"{self._guards.constant(os.environ)}.get({key!r})", os.environ.get(key), f"${key}")
        return default if value is None else value

    def _mapping_get(self, mapping: Any, key: Any, default: Any = None) -> Any:
        """`Mapping.get`, which os.environ inherits."""
        try:
            return self._getitem(mapping, key)
        except KeyError:
            return default

    def _environment_item(self, environment: Any, key: str) -> Any:
        if (value := self._environment(key, MISSING)) is MISSING:
            raise KeyError(key)
        return value

    def _unguardable(self, fn: Callable[..., Any], what: str, /, *args: Any, **kwargs: Any) -> Any:
        self._report_unguarded(what)
        if fn in (eval, exec) and len(args) == 1:
            args = (*args, self._machine.frames.stack[-1].globals, self._locals())
        return fn(*args, **kwargs)
