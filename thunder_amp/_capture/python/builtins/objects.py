"""Attributes, types and identity."""

import collections
import dataclasses
import dis
import functools
import operator
import types
from typing import Any

import torch

from thunder_amp._capture.python.attributes import plain_name
from thunder_amp._capture.python.journal import CONTAINERS
from thunder_amp._capture.python.literals import MISSING, NUMBER_TYPES
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._errors import UnsupportedError
from thunder_amp._torch.tracing import FakeTensor

# These only keep their arguments, and look at none of them.
_HOLDERS = (callable, slice, types.CellType, types.MethodType, types.SimpleNamespace, functools.partial)
_METHOD_KINDS = (staticmethod, classmethod)
_CELL_READS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_EMPTY = types.CellType()
_CLASS_MAKERS = (collections.namedtuple, dataclasses.make_dataclass)


class Objects:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._guards, self._attributes = machine, machine.guards, machine.attributes

    def table(self) -> dict[Any, Lookaside]:
        attributes = self._attributes
        return {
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
            property.__get__: self._get_property,
            property.__set__: lambda prop, obj, value: self._call_accessor(prop, "fset", obj, value),
            property.__delete__: lambda prop, obj: self._call_accessor(prop, "fdel", obj),
            type.__subclasses__: self._subclasses,
            type.__call__: self._machine.construct,
            type: self._type,
            isinstance: self._isinstance,
            issubclass: self._issubclass,
            id: self._id,
            operator.is_: self._is,
            __build_class__: self._class_statement,
            **{fn: functools.partial(self._make_class, fn) for fn in _CLASS_MAKERS},
            dataclasses.dataclass: self._dataclass,
            **{fn: fn for fn in (*_HOLDERS, *_METHOD_KINDS)},
        }

    def _getattr(self, obj: Any, name: str, *default: Any) -> Any:
        try:
            return self._attributes.get(obj, plain_name(name))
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
        attributes = self._attributes
        if (method := attributes.special(obj, "__reduce__")) is not None:
            return self._machine.call(method, obj)
        namespace, slots = attributes.namespace(obj), attributes.slots(obj)
        self._machine.reveal(namespace)
        if isinstance(obj, CONTAINERS):
            self._machine.reveal(obj)
        # It runs natively. That of a module only copies the namespace.
        if attributes.special(obj, "__getstate__") not in (None, torch.nn.Module.__getstate__):
            self._guards.escape((namespace, slots), pin=True)
        return object.__reduce_ex__(obj, protocol)

    def _get_property(self, prop: property, obj: Any, kind: type | None = None) -> Any:
        return prop if obj is None else self._call_accessor(prop, "fget", obj)

    def _call_accessor(self, prop: property, name: str, *args: Any) -> Any:
        if (accessor := self._attributes.get(prop, name)) is None:
            raise AttributeError(f"the property has no {name}")
        return self._machine.call(accessor, *args)

    def _subclasses(self, kind: type) -> list[type]:
        found: list[type] = type.__subclasses__(kind)
        code = f"type.__subclasses__({self._guards.constant(kind)})"
        self._guards.contents(self._guards.alias(code, found, f"{kind.__name__}.__subclasses__()"))
        return list(found)

    def _make_class(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._guards.escape((args, kwargs))
        kind = make(*args, **kwargs)
        self._machine.created[id(kind)] = kind
        return kind

    def _class_statement(self, body: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Its body runs natively, so the variables that it reads itself are guarded here."""
        cells = dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))
        read = []
        for instruction in dis.get_instructions(body):
            name = instruction.argval
            if instruction.opname in _CELL_READS and cells.get(name, _EMPTY) != _EMPTY:
                read.append(self._attributes.get(cells[name], "cell_contents"))
            elif instruction.opname == "LOAD_NAME" and name in body.__globals__:
                read.append(self._machine.load_global(body.__globals__, name))
        self._guards.escape(read, pin=True)
        with self._machine.effects.refusing_writes(read):
            return self._make_class(__build_class__, body, *args, **kwargs)

    def _dataclass(self, kind: type | None = None, /, **options: Any) -> Any:
        if kind is None:
            return functools.partial(dataclasses.dataclass, **options)
        if id(kind) not in self._machine.created:
            raise UnsupportedError("A class from outside is made a dataclass.")
        return dataclasses.dataclass(kind, **options)

    def _type(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return self._make_class(type, *args, **kwargs)
        obj = self._guards.original(args[0])
        if type(obj) is FakeTensor and self._guards.source(obj) is None:
            return torch.Tensor
        return NUMBER_TYPES.get(type(obj), type(obj))

    def _isinstance(self, obj: Any, kinds: Any) -> bool:
        self._guards.escape(kinds)
        obj = self._guards.original(obj)
        for kind in kinds if type(kinds) is tuple else (kinds,):
            is_protocol = getattr(kind, "_is_runtime_protocol", False)
            if is_protocol and (namespace := self._attributes.namespace(obj)) is not None:
                for name in (name for base in kind.__mro__ for name in getattr(base, "__annotations__", ())):
                    self._guards.item(namespace, name)
        return isinstance(obj, kinds) or (type(obj) in NUMBER_TYPES and issubclass(NUMBER_TYPES[type(obj)], kinds))

    def _issubclass(self, kind: type, kinds: Any) -> bool:
        self._guards.escape(kinds)
        return issubclass(kind, kinds)

    def _id(self, value: Any) -> int:
        value = self._guards.original(value)
        self._guards.address_matters(value)
        return id(value)

    def _is(self, left: Any, right: Any) -> bool:
        if {type(left), type(right)} <= {bool, torch.SymBool}:
            return bool(left) is bool(right)
        left, right = self._guards.original(left), self._guards.original(right)
        if left is not right and type(left) is type(right) and self._guards.source(left) and self._guards.source(right):
            self._guards.identity_matters(left)
            self._guards.identity_matters(right)
        return left is right
