"""Python's rules for reading and writing attributes, followed step by step so that each step is guarded."""

import collections
import contextlib
import enum
import logging
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_amp._capture.python.effects import Effects
from thunder_amp._capture.python.guards import Guards, Source
from thunder_amp._capture.python.journal import CONTAINERS
from thunder_amp._capture.python.literals import MISSING, NUMBER_TYPES, concrete, is_literal
from thunder_amp._capture.python.native import is_interpreted, is_interpreted_class, is_known_package, within
from thunder_amp._capture.python.reach import holds_fakes
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.modules import MODULE_MEMBERS
from thunder_amp._torch.tensors import ABOUT_MEMORY
from thunder_amp._torch.tracing import FakeTensor
from thunder_amp._unobserved import real_tensors

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_FUNCTIONS_OF = {staticmethod: ("__func__",), classmethod: ("__func__",), property: ("fget", "fset", "fdel")}
_C_FIELDS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(collections.namedtuple("Fields", "field").__dict__["field"]),
)
# Their C code looks attributes up as `object` does.
_ORDINARY = (object, dict, list, tuple, set, frozenset, BaseException, types.SimpleNamespace, threading.local)


def find(kind: type, name: str, after: type | None = None) -> tuple[Any, type]:
    """What the class, or the first of its bases that has one, holds under `name`; and that class."""
    classes = kind.__mro__ if after is None else kind.__mro__[kind.__mro__.index(after) + 1 :]
    for base in classes:
        if name in base.__dict__:
            return base.__dict__[name], base
    return MISSING, kind


def plain_name(name: str) -> str:
    """The name of an attribute goes into the guards' code, and may be given as the member of an enum."""
    return str.__str__(name)


def _of_class(kind: type, name: str) -> Any:
    return find(kind, name)[0]


def _field(obj: Any, name: str) -> Any:
    try:
        return getattr(obj, name, None)
    except ValueError:  # an empty cell
        return None


def of_memory(tensor: torch.Tensor, name: str) -> Any:
    """An attribute in which a fake may differ from its tensor. It is a function so that it can have a lookaside."""
    return getattr(tensor, name)


def _can_change(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE)


def _is_users(kind: type) -> bool:
    return _can_change(kind) and not (within(kind.__module__, ("torch",)) or is_known_package(kind.__module__))


class TensorAttributes(NamedTuple):
    """The names that the function has set on a tensor which it computed. A fake has attributes of its own as well."""

    tensor: torch.Tensor  # holding it keeps its id from being reused
    names: set[str]


class Attributes:
    def __init__(self, guards: Guards, effects: Effects, call: Callable[..., Any], created: dict[int, Any]) -> None:
        self._guards, self._effects, self._call, self._created = guards, effects, call, created
        self._namespaces: dict[int, Source] = {}
        self._class_dicts: dict[type, Any] = {}

    def guard_state(self, source: Source) -> None:
        """Native code may call the instance's methods, and so read any of its attributes."""
        obj, kind = source.value, type(source.value)
        if not (is_interpreted_class(kind) or kind is types.SimpleNamespace) or isinstance(obj, torch.nn.Module):
            self._guards.pin(source)
            if not (within(kind.__module__, ("numpy", "scipy")) and _can_change(kind)):  # as a sparse matrix can
                return
        source.contents_guarded = True
        if kind.__hash__ is object.__hash__:  # its identity may show too
            self._guards.identity_matters(obj)
        self._guards.escape(self.namespace(obj), pin=True)
        self._guards.escape(self.slots(obj), pin=True)

    def slots(self, obj: Any) -> list[Any]:
        """The values of those that are filled, guarded."""
        values = []
        for base in type(obj).__mro__:
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        values.append(self._natively(obj, name))
        return values

    def of_class(self, kind: type, name: str, after: type | None = None) -> Any:
        """`find`, guarded."""
        value, owner = find(kind, name, after)
        if value is not MISSING and _can_change(kind) and id(kind) not in self._created and not name.startswith("__"):
            self._guards.watch.note(f"{kind.__qualname__}.{name}", _of_class, kind, name)
        if value is not MISSING and after is not None:
            self._not_hidden(kind.__mro__[kind.__mro__.index(after) + 1 :], owner, name)
        kind = kind if after is None else owner
        if not _can_change(kind) or (value is not MISSING and (id(owner) in self._created or not _can_change(owner))):
            return value
        guards, path = self._guards, f"{kind.__qualname__}.{name}"
        source = guards.adopt(kind, kind.__qualname__)
        if name in source.items or name in guards.adopt(owner, owner.__qualname__).written:
            return value
        source.items[name] = value
        if value is MISSING:
            if not hasattr(kind, name):  # else it is the metaclass's
                guards.require(f"not hasattr({source.variable}, {name!r})", f"{path} now exists")
        elif type(value) is types.FunctionType or not hasattr(type(value), "__get__"):
            guards.read(f"{source.variable}.{name}", value, path, pin=True)
        else:
            guards.require(
                f"{guards.constant(owner.__dict__)}[{name!r}] is {guards.constant(value)}", f"{path} was replaced"
            )
            self._not_hidden(kind.__mro__, owner, name)
            guards.adopt(value, path)
            for part in _FUNCTIONS_OF.get(type(value), ()):
                guards.adopt(getattr(value, part), path)
        return value

    def _not_hidden(self, classes: tuple[type, ...], owner: type, name: str) -> None:
        for kind in filter(_can_change, classes[: classes.index(owner)]):
            self._not_in_class(kind, name)

    def _class_dict(self, kind: type) -> Source:
        """`vars(kind)`, which is a new view at each look-up. The guards know one."""
        return self._guards.adopt(self._class_dicts.setdefault(kind, vars(kind)), f"vars({kind.__qualname__})")

    def _not_in_class(self, kind: type, name: str) -> None:
        if name not in self._guards.adopt(kind, kind.__qualname__).written:
            condition = f"{name!r} not in {self._class_dict(kind).variable}"
            self._guards.require(condition, f"{kind.__qualname__}.{name} now exists")

    def _stays_visible(self, kind: type, name: str) -> None:
        """A property that is added to one of the user's classes would hide the instance's attribute."""
        for base in kind.__mro__:
            if name in vars(base):
                self.of_class(kind, name)
                return
            if _can_change(base) and not within(base.__module__, ("torch", "thunder_amp", "typing", "abc")):
                self._not_in_class(base, name)

    def special(self, obj: Any, name: str) -> Any:
        """The interpreted special method `name` of `obj`'s class, or None if C or library code does the job."""
        if not is_interpreted(find(type(obj), name)[0]):
            return None
        return self.of_class(type(obj), name)

    def namespace(self, obj: Any) -> dict[str, Any] | None:
        """`obj.__dict__`, known to the guards if `obj` is."""
        kind = type(obj)
        if isinstance(obj, threading.local):
            namespace: dict[str, Any] = threading.local.__getattribute__(obj, "__dict__")
        elif kind.__dictoffset__ and not issubclass(kind, type):
            namespace = object.__getattribute__(obj, "__dict__")
        else:
            return None
        source = self._guards.source(obj)
        if source is None and self._came_unseen(obj):
            source = self._guards.adopt(obj, f"a {kind.__name__}")
        if source is not None and id(obj) not in self._namespaces:
            if issubclass(kind, types.ModuleType):
                known = self._guards.adopt(namespace, source.path)
            elif type(find(kind, "__getattribute__")[0]) is types.FunctionType:
                code = f"object.__getattribute__({source.variable}, '__dict__')"
                known = self._guards.alias(code, namespace, source.path)
            else:
                known = self._guards.alias(f"{source.variable}.__dict__", namespace, source.path)
            known.attributes = True
            self._namespaces[id(obj)] = known
        return namespace

    def _came_unseen(self, obj: Any) -> bool:
        """Whether native code has given us an object whose attributes may change, and that is older than this call."""
        if isinstance(obj, (enum.Enum, logging.Logger)):
            return True
        if id(obj) in self._created or isinstance(obj, (*CONTAINERS, BaseException, torch.Tensor, type)):
            return False
        # One with fakes in it is new: a special method has made it, which C code such as `sum` has called.
        return is_interpreted_class(type(obj)) and not holds_fakes(obj, self._guards)

    def get(self, obj: Any, name: str) -> Any:
        kind = type(obj)
        if issubclass(kind, torch.Tensor):
            return self._of_tensor(obj, name)
        if kind in NUMBER_TYPES and (name == "__class__" or not hasattr(kind, name)):
            plain = NUMBER_TYPES[kind]  # a symbol passes for the number that it stands for
            if name == "__class__":
                return plain
            return getattr(concrete(obj) if hasattr(plain, name) else plain(), name)
        if kind is super:
            return self._of_super(obj, name)
        if issubclass(kind, type):
            return self._of_type(obj, name)
        if kind is types.MethodType:
            return getattr(obj, name) if hasattr(kind, name) else self.get(obj.__func__, name)
        if is_literal(obj) and not _is_users(find(kind, name)[1]):
            value = getattr(obj, name)
            if isinstance(obj, enum.Enum) and name == "value" and not is_literal(value):
                self._guards.adopt(value, f"{kind.__name__}.{obj.name}.value")
            return value
        if issubclass(kind, types.ModuleType):
            return self._of_module(obj, name)
        getter, owner = find(kind, "__getattribute__")
        try:
            if is_interpreted(getter):
                return self._call(self.of_class(kind, "__getattribute__"), obj, name)
            if owner in _ORDINARY or owner.__module__ in ("builtins", "collections", "functools"):
                return self.get_plainly(obj, name)
            return self._natively(obj, name)
        except AttributeError:
            fallback = find(kind, "__getattr__")[0]
            if fallback is MISSING:
                raise
        if fallback is torch.nn.Module.__getattr__:
            return self.member(obj, name)
        if is_interpreted(fallback):
            return self._call(self.of_class(kind, "__getattr__"), obj, name)
        return self._natively(obj, name)

    def get_plainly(self, obj: Any, name: str) -> Any:
        """`object.__getattribute__`."""
        kind = type(obj)
        if name == "__class__":
            return kind
        if name == "__dict__" and (namespace := self.namespace(obj)) is not None:
            return namespace
        found = find(kind, name)[0]
        if found is MISSING or not hasattr(type(found), "__set__"):
            namespace = self.namespace(obj)
            if namespace is not None and (value := self._guards.item(namespace, name)) is not MISSING:
                if self._guards.source(obj) is not None:
                    self._stays_visible(kind, name)
                return value
        if found is MISSING:
            # A module's parameters are looked up here first. A new class attribute would not hide them.
            if not (isinstance(obj, torch.nn.Module) and any(name in vars(obj).get(key, ()) for key in MODULE_MEMBERS)):
                self.of_class(kind, name)
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return self._bound(self.of_class(kind, name), obj, kind, name)

    def _bound(self, found: Any, obj: Any, kind: type, name: str) -> Any:
        descriptor = type(found)
        if descriptor is property and obj is not None and found.fget is not None:
            return self._call(found.fget, obj)
        if descriptor in _C_FIELDS and obj is not None:
            return self._natively(obj, name)
        getter = find(descriptor, "__get__")[0]
        if getter is MISSING:
            return found
        if is_interpreted(getter) or getter is property.__get__:
            return self._call(getter, found, obj, kind)
        return getter(found, obj, kind)

    def _natively(self, obj: Any, name: str) -> Any:
        """An attribute that C code holds or works out."""
        source = self._guards.source(obj)
        value = getattr(obj, name, MISSING)
        if source is None:
            return getattr(obj, name) if value is MISSING else value
        path = source.path if name == "cell_contents" else f"{source.path}.{name}"
        if _field(obj, name) is value:
            self._guards.watch.note(path, _field, obj, name)
        if name not in source.written:
            if value is MISSING:
                self._guards.require(f"not hasattr({source.variable}, {name!r})", f"{path} now exists")
            elif getattr(obj, name) is value or is_literal(value):
                value = self._guards.read(f"{source.variable}.{name}", value, path, may_vary=name == "cell_contents")
            else:  # made afresh, from whatever the object holds
                self._guards.escape(obj, pin=True)
        return getattr(obj, name) if value is MISSING else value

    def member(self, module: torch.nn.Module, name: str) -> Any:
        """`torch.nn.Module.__getattr__`, which every use of a parameter or a submodule goes through."""
        namespace = self.namespace(module) or {}
        holders = [key for key in MODULE_MEMBERS if name in namespace.get(key, ())]
        for key in holders[:1] or [key for key in MODULE_MEMBERS if key in namespace]:
            if (value := self._guards.item(self._guards.item(namespace, key), name)) is not MISSING:
                return value
        raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")

    def _of_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        original = self._guards.original(tensor)
        is_fake = isinstance(original, FakeTensor) and self._guards.source(original) is None
        kind = torch.Tensor if is_fake else type(original)
        if name == "__class__":
            return kind
        if name in ABOUT_MEMORY:
            return self._call(of_memory, tensor, name)
        found, owner = find(kind, name)
        if (source := self._guards.source(original)) is not None:
            if name == "grad":
                with no_function_modes():
                    return self._guards.read(f"{source.variable}.grad", original.grad, f"{source.path}.grad")
            is_python = is_interpreted(found) or is_interpreted(getattr(found, "fget", None))
            if found is MISSING or name == "__dict__" or is_python or _is_users(owner):
                return self.get_plainly(original, name)
        return getattr(tensor, name)

    def _of_super(self, proxy: Any, name: str) -> Any:
        kind, obj = proxy.__self_class__, proxy.__self__
        found = self.of_class(kind, name, after=proxy.__thisclass__)
        if found is MISSING or type(found) in _C_FIELDS:
            return getattr(proxy, name)
        return self._bound(found, None if obj is kind else obj, kind, name)

    def _of_type(self, kind: type, name: str) -> Any:
        if name == "__dict__" and _can_change(kind) and id(kind) not in self._created:
            return self._class_dict(kind).value
        on_metaclass, owner = find(type(kind), name)
        if not hasattr(type(on_metaclass), "__set__") and (found := self.of_class(kind, name)) is not MISSING:
            return self._bound(found, None, kind, name)
        if on_metaclass is not MISSING and _is_users(owner):
            self._not_hidden(kind.__mro__, object, name)
            return self._bound(self.of_class(type(kind), name), kind, type(kind), name)
        if is_interpreted(on_metaclass) or type(on_metaclass) is property:
            return self._bound(on_metaclass, kind, type(kind), name)
        if on_metaclass is MISSING and (fallback := self.special(kind, "__getattr__")) is not None:
            return self._call(fallback, kind, name)
        return getattr(kind, name)

    def _of_module(self, module: types.ModuleType, name: str) -> Any:
        self._guards.adopt(module, getattr(module, "__name__", "a module"))
        namespace = self.namespace(module) or {}
        if name == "__dict__":
            return namespace
        if name not in namespace:
            with contextlib.suppress(AttributeError), real_tensors():
                getattr(module, name)  # a lazy module fills itself in
        return self._guards.item(namespace, name) if name in namespace else self._natively(module, name)

    def set(self, obj: Any, name: str, value: Any) -> None:
        """`setattr`, or `delattr` if the value is MISSING."""
        obj, name = self._guards.original(obj), plain_name(name)
        hook = "__delattr__" if value is MISSING else "__setattr__"
        if (method := self.special(obj, hook)) is not None:
            self._call(method, obj, name, *(() if value is MISSING else (value,)))
        elif isinstance(obj, type) or type(find(type(obj), hook)[0]) is types.FunctionType:
            if isinstance(obj, type):
                self._guards.adopt(obj, obj.__qualname__)
            self._set_natively(setattr, obj, name, value)
        else:
            self.set_plainly(obj, name, value)

    def set_plainly(self, obj: Any, name: str, value: Any) -> None:
        """`object.__setattr__`."""
        found = find(type(obj), name)[0]
        hook, arguments = ("__delete__", ()) if value is MISSING else ("__set__", (value,))
        if type(found) is property and (accessor := found.fdel if value is MISSING else found.fset) is not None:
            self._call(accessor, obj, *arguments)
        elif (method := self.special(found, hook)) is not None:
            self._call(method, found, obj, *arguments)
        elif isinstance(obj, torch.Tensor) and hasattr(type(found), "__set__"):
            setattr(obj, name, value)  # the recorder sees it
        elif hasattr(type(found), "__set__") or (namespace := self.namespace(obj)) is None:
            setters = (vars(base).get("__setattr__") for base in type(obj).__mro__)
            self._set_natively(next(x for x in setters if type(x) is types.WrapperDescriptorType), obj, name, value)
        elif value is MISSING and self._guards.item(namespace, name) is MISSING:
            raise AttributeError(name)
        else:
            self._effects.store(namespace, name, value)
            if isinstance(obj, torch.Tensor) and self._guards.source(obj) is None:
                names = self._created.setdefault(id(obj), TensorAttributes(obj, set())).names
                if value is MISSING:
                    names.discard(name)
                else:
                    names.add(name)

    def _set_natively(self, setter: Callable[..., Any], obj: Any, name: str, value: Any) -> None:
        try:
            old = vars(obj).get(name, MISSING) if isinstance(obj, type) else getattr(obj, name, MISSING)
        except ValueError:  # an empty cell
            old = MISSING
        self._effects.set_attribute(_delete if value is MISSING else setter, obj, name, value, old)


def _delete(obj: Any, name: str, value: Any) -> None:
    """Called again with the old value, it undoes itself."""
    if value is MISSING:
        delattr(obj, name)
    else:
        setattr(obj, name, value)
