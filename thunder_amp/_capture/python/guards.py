"""Turns each read of a value from outside the function into a line of code that checks it on later calls."""

import ast
import enum
import functools
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from thunder_amp._capture.checks import Check, GuardStep
from thunder_amp._capture.python.arrays import Arrays, holds_objects, is_buffer, same_array
from thunder_amp._capture.python.journal import CONTAINERS, Journal, base_container
from thunder_amp._capture.python.literals import COMPARED, LARGEST_SYMBOL, MISSING, SINGLETONS, is_literal, same
from thunder_amp._capture.python.watch import Watch, items_of
from thunder_amp._errors import UnsupportedError, unguardable
from thunder_amp._ir import Number
from thunder_amp._torch.dispatch import OperatorBase, OpOverloadPacket
from thunder_amp._torch.modules import MODULE_MEMBERS
from thunder_amp._torch.plain import Likeness

_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_LONGEST_TUPLE_OF_SYMBOLS = 8
_NAMED = (type, ModuleType, FunctionType, BuiltinFunctionType)
# Any C function may call these.
_AS_NUMBER = ("__index__", "__float__", "__round__", "__add__", "__radd__", "__array__")


@dataclass
class Source:
    """An object that existed before the call, and the variable of the guard code that holds it."""

    variable: str
    path: str  # how the user would reach it
    value: Any
    pinned: bool = False  # checked by identity, not by what was read from it
    contents_guarded: bool = False
    items: dict[Hashable, Any] = field(default_factory=dict)  # what has been read already
    written: set[Hashable] = field(default_factory=set)
    journal: Journal | None = None  # of a container that has been written
    length: Any = None  # that of a container before the call, once it is guarded
    attributes: bool = False  # it is a __dict__ or the like, so its keys read as attributes


class Guards:
    def __init__(self, symbolize: Callable[[str, Any], Any], guard_state: Callable[[Source], None]) -> None:
        """`guard_state` guards an instance that native code looks into."""
        self.arrays, self.watch = Arrays(), Watch()
        self.originals: dict[int, torch.Tensor] = {}  # the tensors from outside, by the ids of their fakes
        self.callbacks: dict[Any, Any] = {}  # what native code got in place of a callable, and that callable
        self.members: set[int] = set()  # the ids of what the modules that were read have registered
        self.steps: list[GuardStep] = []
        self.constants: dict[str, Any] = {"same": same, "same_array": same_array, "members": Likeness()}
        self._guard_state = guard_state
        self._symbolize = symbolize
        self._sources: dict[int, Source] = {}
        self._conditions: set[str] = set()
        self._bound_symbols: dict[str, str] = {}  # how the user would reach each
        self._distinct: dict[str, Source] = {}
        self._addresses: dict[int, Source] = {}  # the results of `id`
        self._ints: set[int] = set()  # those that the generated code holds

    def constant(self, value: Any) -> str:
        self._ints.update(x for x in (value if type(value) is tuple else (value,)) if type(x) is int)
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        label = value.__name__ if issubclass(type(value), (type, FunctionType)) else type(value).__name__
        name = f"{re.sub(r'[^A-Za-z]', '', label) or 'constant'}_{id(value):x}"
        self.constants[name] = value
        return name

    def require(
        self, condition: str, text: str, *, member: str | None = None, tensor: str | None = None, **details: Any
    ) -> None:
        """`member` and `tensor` are the GuardStep's, and `details` are further fields of the Check."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.steps.append(GuardStep(condition, Check(text, **details), member, tensor))

    def _require_same(self, code: str, value: Any, path: str) -> None:
        old = getattr(value, "__name__", None) if issubclass(type(value), _NAMED) else None
        text = f"{path} was replaced" if old is None else f"{path} is no longer {old}"
        self.require(f"{code} is {self.constant(value)}", text, now=old and code)

    def _assign(self, variable: str, code: str) -> None:
        self.steps.append(GuardStep(f"{variable} = {code}"))

    def source(self, value: Any) -> Source | None:
        return self._sources.get(id(value))

    def original(self, value: Any) -> Any:
        """Torch hands a custom Function or a checkpoint the fake of its argument. It must pass for the tensor."""
        return self.originals.get(id(value), value)

    def adopt(self, value: Any, path: str) -> Source:
        """Know an object that is the same one on every call, such as a class or a module's globals."""
        source = self._sources.get(id(value)) or Source(self.constant(value), path, value, pinned=True)
        if value is not None:
            self._sources[id(value)] = source
        return source

    def alias(self, code: str, value: Any, path: str) -> Source:
        """Know an object whose type needs no check, such as a `__dict__`."""
        if (source := self.source(value)) is not None:
            self.require(f"{code} is {source.variable}", f"{path} is no longer the same object as {source.path}")
            return source
        source = self._sources[id(value)] = Source(f"v{len(self._sources)}", path, value)
        self._assign(source.variable, code)
        return source

    def read(self, code: str, value: Any, path: str, *, pin: bool = False, may_vary: bool = False) -> Any:
        """Guard that `code` gives `value`, or something that the function cannot tell from it.

        Returns the value, or a symbol for an int or a float that `may_vary` and has been seen to, also in a tuple.
        """
        kind = type(value)
        if is_literal(value):
            numbers = _numbers_in(value, path) if may_vary else {}
            symbols = {place: self._symbolize(place, number) for place, number in numbers.items()}
            if any(symbols[place] is not number for place, number in numbers.items()):
                return self._read_symbols(code, value, path, symbols)
            self._require_equal(code, value, path, set(map(type, numbers.values())))
        elif issubclass(kind, (type, ModuleType)) or (pin and kind is FunctionType) or _is_builtin(value):
            self._require_same(code, value, path)
            self.adopt(value, path).pinned = True
        elif kind is MethodType:  # made afresh by each look-up
            self.require(f"type({code}) is {self.constant(kind)}", f"{path} is no longer a method")
            self.read(f"{code}.__func__", value.__func__, path, pin=True)
            self.read(f"{code}.__self__", value.__self__, path.rpartition(".")[0] or "self")
        elif kind in (BuiltinFunctionType, MethodWrapperType):  # a method of a built-in object
            self.require(f"{code}.__name__ == {value.__name__!r}", f"{path} was replaced")
            self.read(f"{code}.__self__", value.__self__, f"{path}.__self__")
        else:
            self._read_object(code, value, path)
        return value

    def _require_equal(self, code: str, value: Any, path: str, may_vary: set[type]) -> None:
        text, condition = f"{path} is no longer {value!r:.60}", self._equality(code, value)
        self.require(condition, text, about_shape=int in may_vary, about_float=float in may_vary, now=code)

    def _read_symbols(self, code: str, value: Any, path: str, symbols: dict[str, Any]) -> Any:
        """`value`, with the symbols in their places."""
        kind, symbol = type(value), symbols.get(path, value)
        if kind is not tuple and symbol is value:
            self._require_equal(code, value, path, {kind} if path in symbols else set())
            return value
        text = f"{path} is no longer {'an' if kind is int else 'a'} {kind.__name__}"
        self.require(f"type({code}) is {kind.__name__}", text, now=code)
        if kind is tuple:
            self.require(f"len({code}) == {len(value)}", f"len({path}) is no longer {len(value)}", now=f"len({code})")
            return tuple(self._read_symbols(f"{code}[{i}]", x, f"{path}[{i}]", symbols) for i, x in enumerate(value))
        if kind is int:
            self.require(f"{code} <= {LARGEST_SYMBOL}", f"{path} is too large for a symbol", about_shape=True)
        self.bind(Number.of(symbol), code, path)
        return symbol

    def _read_object(self, code: str, value: Any, path: str) -> None:
        is_new = self.source(value) is None
        variable = self.alias(code, value, path).variable
        if not is_new:
            return
        if type(value) is FunctionType:  # a lambda made afresh for each call need not compile again
            condition = f"{variable}.__code__ is {self.constant(value.__code__)}"
            self.require(
                f"{condition} and {variable}.__globals__ is {self.constant(value.__globals__)}",
                f"{path} is no longer {value.__name__}",
                now=variable,
            )
        else:
            self.require(
                f"type({variable}) is {self.constant(type(value))}",
                f"{path} is no longer a {type(value).__name__}",
                now=f"type({variable})",
            )

    def _equality(self, code: str, value: Any) -> str:
        kind, constant = type(value), self.constant(value)
        if kind in SINGLETONS or isinstance(value, enum.Enum):
            return f"{code} is {constant}"
        if kind in (int, str, torch.device) or (kind is float and value and not math.isnan(value)):
            return f"type(x := {code}) is {self.constant(kind)} and x == {constant}"
        return f"(x := {code}) is {constant} or same(x, {constant})"

    def is_unbound_symbol(self, size: Any) -> bool:
        return isinstance(size, Number) and size.symbols == (size.name,) and size.name not in self._bound_symbols

    def bind(self, size: Any, code: str, path: str) -> None:
        if self.is_unbound_symbol(size):
            self._bound_symbols[size.name] = path
            self._assign(size.name, code)
        else:
            self.require(f"{code} == {size}", f"{path} is no longer {self.named(size)}", about_shape=True, now=code)

    def named(self, code: Any) -> str:
        """With the user's names for the symbols."""
        return re.sub(r"\w+", lambda word: self._bound_symbols.get(word[0], word[0]), str(code))

    def _code_of_key(self, key: Any) -> str:
        return known.variable if (known := self.source(key)) else self.constant(key)

    def item(self, container: Any, key: Any) -> Any:
        """`container[key]` for a dict, or MISSING, without calling a subclass's methods."""
        value = dict.get(container, key, MISSING)
        if (source := self.source(container)) is None:
            return value
        self.watch.note(_item_path(source, key), dict.get, container, key)
        if source.contents_guarded or key in source.written:
            return value
        if key in source.items:
            return source.items[key]
        self.escape(key)
        key_code, path = self._code_of_key(key), _item_path(source, key)
        exact = type(container) in (dict, OrderedDict)
        if value is MISSING:
            found = f"{key_code} in {source.variable}" if exact else f"dict.__contains__({source.variable}, {key_code})"
            self.require(f"not {found}", f"{path} now exists")
        elif source.attributes and key in MODULE_MEMBERS and type(value) in (dict, OrderedDict):
            self.alias(f"{source.variable}[{key_code}]", value, source.path).attributes = True
            self.members.update(map(id, value.values()))
        else:
            if exact:
                code = f"{source.variable}[{key_code}]"
            else:
                code = f"dict.get({source.variable}, {key_code}, {self.constant(MISSING)})"
            value = self.read(code, value, path, pin=source.pinned, may_vary=True)
        source.items[key] = value
        return value

    def contents(self, source: Source) -> None:
        """Guard all that a container held before the call."""
        if source.journal is not None:
            source.journal.catch_up()
        self.watch.note(source.path, items_of, source.value)
        if source.contents_guarded:
            return
        source.contents_guarded = True
        variable, path, base = source.variable, source.path, base_container(source.value)
        value = source.value if source.journal is None or source.journal.original is None else source.journal.original
        items = list(base.__iter__(value))
        listed = f"{base.__name__ if base in (list, tuple, dict, set) else self.constant(base)}.__iter__({variable})"
        if issubclass(base, dict) and all(type(key) is str for key in items):
            condition = f"list({listed}) == {items!r}" if items else f"not dict.__len__({variable})"
            self.require(condition, f"the keys of {path or 'the module'} differ", now=f"list({listed})", keys=items)
        elif all(map(is_literal, items)):
            text = f"the items of {path} are no longer {items!r:.200}"
            self.require(f"same(tuple({listed}), {self.constant(tuple(items))})", text, now=f"list({listed})")
        else:
            self._assign(f"{variable}_items", f"list({listed})")
            length = f"len({variable}_items)"
            self.require(f"{length} == {len(items)}", f"len({path}) is no longer {len(items)}", now=length)
            for index, item in enumerate(items):
                self.read(f"{variable}_items[{index}]", item, f"{path}[{index}]")
        if issubclass(base, dict):
            for key in items:
                key_code = self._code_of_key(key)
                code = f"{variable}[{key_code}]" if type(source.value) is base else f"dict.get({variable}, {key_code})"
                self.read(code, dict.__getitem__(value, key), _item_path(source, key), pin=source.pinned)

    def escape(self, value: Any, *, pin: bool = False, _seen: set[int] | None = None) -> None:
        """`value` goes to code that we do not watch. Guard all that such code can see of it.

        With `pin`, that code may look at attributes too, so an instance must stay as it is.
        """
        kind = type(value)
        if kind in COMPARED or kind in SINGLETONS or issubclass(kind, torch.Tensor):
            return
        source = self.source(value)
        if issubclass(kind, CONTAINERS):
            seen = set() if _seen is None else _seen
            if id(value) not in seen:
                seen.add(id(value))
                if source is not None:
                    self.contents(source)
                items = dict.values(value) if isinstance(value, dict) else base_container(value).__iter__(value)
                for item in list(items):
                    self.escape(item, pin=pin, _seen=seen)
        elif source is None:
            if pin and is_dict_view(value):  # made inside, but its items may come from outside
                self.escape(_items_in_view(value), pin=True)
        elif is_buffer(value):
            self._buffer(source)
        elif is_dict_view(value):
            listed, items = "{}.items()" if kind is MappingProxyType else "{}", _items_in_view(value)
            if not source.contents_guarded:
                source.contents_guarded = True
                self.read(f"tuple({listed.format(source.variable)})", items, source.path)
                self.escape(items, pin=pin)
        elif (pin or any(hasattr(kind, name) for name in _AS_NUMBER)) and not source.contents_guarded:
            self._guard_state(source)

    def _buffer(self, source: Source) -> None:
        if not source.contents_guarded:
            if holds_objects(source.value):
                raise unguardable(f"{source.path}, an array that holds more than numbers")
            source.contents_guarded = True
            copy = self.constant(self.arrays.watch(source.value, source.path))
            self.require(f"same_array({source.variable}, {copy})", f"the values of {source.path} changed")

    def part_of_array(self, source: Source, key: Any) -> Any:
        """`array[key]`, which costs the guards no more than its own size."""
        array, code, path = source.value, f"{source.variable}[{self.constant(key)}]", f"{source.path}[{key!r}]"
        if is_literal(part := array[key]):  # a view of it, since a tensor that is written may share its memory
            self.arrays.watch(array[(*key, ...) if type(key) is tuple else (key, ...)], path)
        return self.read(code, part, path)

    def pin(self, source: Source) -> None:
        if not source.pinned:
            source.pinned = True
            self._require_same(source.variable, source.value, source.path)

    def identity_matters(self, value: Any) -> None:
        """The function could tell whether `value` is the same object as another one."""
        if (source := self.source(value)) is not None:
            self._distinct[source.variable] = source

    def address_matters(self, value: Any) -> None:
        """The function has its `id`. If that is kept, or compared with one that was, no other object will do."""
        self.identity_matters(value)
        if (source := self.source(value)) is not None:
            self._addresses[id(value)] = source

    def hashed(self, key: Any) -> None:
        """`key` is looked up in a set or a dict, or put into one."""
        if id(key) in self.originals:
            raise UnsupportedError("A tensor that torch has handed to a callback is used as a key.")
        if isinstance(key, tuple):
            self.escape(key)
            for part in key:
                self.hashed(part)
        elif not is_literal(key):
            self.identity_matters(key)
            if type(key).__hash__ is not object.__hash__:
                self.escape(key, pin=True)

    def forget_sources(self) -> None:
        for source in self._sources.values():
            vars(source).clear()
        self._sources.clear()
        self.originals.clear()
        self.callbacks.clear()
        self.arrays, self.watch = Arrays(), Watch()

    def finish(self, symbols: list[Number], conditions: str | None) -> None:
        """Add the checks that span several values."""
        if conditions:
            self._require_of_sizes(symbols, conditions)
        for address in self._ints & self._addresses.keys():
            self.pin(self._addresses[address])
        self._require_distinct()

    def _require_of_sizes(self, symbols: list[Number], conditions: str) -> None:
        code = re.sub(r"L\['t(\d+)'\]", lambda match: symbols[int(match[1])].name, conditions)
        whole = ast.parse(code, mode="eval").body
        is_conjunction = isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And)
        for part in map(ast.unparse, whole.values if is_conjunction else [whole]):  # type: ignore[attr-defined]
            names = [name for name in self._bound_symbols if re.search(rf"\b{name}\b", part)]
            values = ", ".join(f"{self._bound_symbols[name]!r}: {name}" for name in names)
            text = f"the sizes no longer satisfy {self.named(part):.200}"
            self.require(part, text, about_shape=True, now=f"{{{values}}}")

    def _require_distinct(self) -> None:
        """Two objects must stay two if the function could tell, or if it writes into one of that type."""
        written = [s for s in self._sources.values() if s.journal is not None or s.written]
        written_types = {type(s.value) for s in written if not s.pinned}
        written_attributes = any(s.attributes for s in written)
        for source in self._sources.values():
            if type(source.value) in written_types and (written_attributes or not source.attributes):
                self._distinct[source.variable] = source
        if len(self._distinct) > 1:
            identities = ", ".join(f"id({variable})" for variable in self._distinct)
            self.require(
                f"len({{{identities}}}) == {len(self._distinct)}", "objects that were distinct are now the same"
            )


def is_dict_view(value: Any) -> bool:
    return issubclass(type(value), _VIEWS)


def _items_in_view(view: Any) -> tuple[Any, ...]:
    return tuple(view.items() if type(view) is MappingProxyType else view)


def _numbers_in(literal: Any, path: str) -> dict[str, int | float]:
    """Those that could be symbols, by their paths."""
    kind = type(literal)
    if kind is tuple and len(literal) <= _LONGEST_TUPLE_OF_SYMBOLS:
        return {place: x for i, item in enumerate(literal) for place, x in _numbers_in(item, f"{path}[{i}]").items()}
    return {path: literal} if kind is float or (kind is int and literal <= LARGEST_SYMBOL) else {}


def _item_path(source: Source, key: Any) -> str:
    if source.attributes:
        return f"{source.path}.{key}" if source.path else str(key)
    return f"{source.path}[{key!r}]" if is_literal(key) else f"{source.path}[...]"


def _is_builtin(value: Any) -> bool:
    """A function implemented in C that is the same object at each look-up."""
    kind = type(value)
    if kind is BuiltinFunctionType:
        return (
            value.__self__ is None
            or isinstance(value.__self__, ModuleType)
            or "pybind" in type(value.__self__).__name__
            or type(value.__self__).__name__ == "PyCapsule"
        )
    is_operator = issubclass(kind, (OperatorBase, OpOverloadPacket))
    return is_operator or kind in (MethodDescriptorType, WrapperDescriptorType, functools._lru_cache_wrapper)
