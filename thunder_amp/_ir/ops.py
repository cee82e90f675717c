"""One line of a trace: what it calls, what it reads and writes, and where it came from."""

import enum
import functools
import keyword
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any

import torch
from thunder.core import dtypes, prims
from thunder.core.codeutils import Positions
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, Symbol

from thunder_amp._ir.values import Named, Number, Value
from thunder_amp._state import AutocastState
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import bare_call_of, schema_of

aten = torch.ops.aten

# These do what the operator does, without the cost of boxing the arguments.
_DIRECT_CALLS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.mm.default: torch.mm,
    aten.relu.default: torch.relu,
    aten.t.default: torch.t,
    aten.permute.default: torch.permute,
    aten.transpose.int: torch.transpose,
    aten.reshape.default: torch.reshape,
    aten.detach.default: torch.detach,
}


# A cast that no executor has fused stays a prim in the printed trace; these names then make torch run it.
_RUNNABLE_CASTS = {
    "prims": SimpleNamespace(convert_element_type=torch.Tensor.to),
    "dtypes": SimpleNamespace(bool8=torch.bool, **{n: x for n, x in vars(torch).items() if isinstance(x, torch.dtype)}),
}


def leaves(tree: Any) -> Iterator[Any]:
    """The items of nested lists, tuples and dicts."""
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(fn, item) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(fn, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return fn(tree)


@functools.cache
def out_of_place(operator: OpOverload) -> Any:
    """The ATen operator that takes the same arguments as an in-place one, or None. Overloads' names do not pair up."""

    def parameters(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(overload).arguments]

    name = operator.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if operator.namespace == "aten" and name.endswith("_") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((twin for twin in overloads if parameters(twin) == parameters(operator)), None)


class Rule(enum.Enum):
    """What decided the dtypes of a torch call."""

    AUTOCAST = "torch's policy"
    OVERRIDE = "an override"
    UNAFFECTED = "follows its inputs"
    DISABLED = "autocast is off"
    OTHER_DEVICE = "autocast is on for another device"


@dataclass(frozen=True)
class Site:
    """The torch call that an op belongs to. An op of the backward has the site of its forward."""

    call: str = ""
    filename: str | None = None
    line: int | None = None
    module: str | None = None  # its path; "" is the compiled module itself
    rule: Rule = Rule.UNAFFECTED
    override: str | None = None  # the key of the Policy that applied
    autocast: AutocastState | None = field(default=None, compare=False)  # None if it was off for every device

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}" if self.filename else "an unknown line"


@dataclass(frozen=True)
class CastReason:
    """Marks a cast as autocast's, not the user's."""

    text: str
    cache_enabled: bool
    may_be_cached: bool  # if what it casts is a weight


_WANTED_CAST = Symbol("wanted_by_autocast", id="wanted_by_autocast")


def _literal(value: Any) -> str | None:
    """Code for a value that can be written out."""
    if isinstance(value, Proxy):
        return str(value.name)
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, dtypes.dtype):
        return f"dtypes.{str(value).rpartition('.')[2]}"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    return None


@functools.cache
def _operator_symbol(operator: OpOverload) -> Symbol:
    namespace, name, overload = str(operator).split(".")
    parts = [] if namespace == "aten" and name not in ("max", "min", "round", "abs") else [namespace]
    return Symbol("_".join([*parts, name, *([] if overload == "default" else [overload])]), id=str(operator))


_ATEN = SimpleNamespace()  # what `aten` is in a trace: the ops that traces use, each in its quickest form


@functools.cache
def _aten_name(operator: OpOverload) -> str | None:
    """How a trace calls one of ATen's own operators, such as `aten.addmm` or `aten.add.Tensor`."""
    namespace, name, overload = str(operator).split(".")
    if (
        namespace != "aten"
        or keyword.iskeyword(name)
        or keyword.iskeyword(overload)
        or hasattr(functools.partial, overload)
    ):
        return None
    if not hasattr(_ATEN, name):
        packet = operator.overloadpacket
        # Unlike a built-in function, a partial can hold the other overloads as attributes.
        setattr(
            _ATEN, name, functools.partial(_quickest(packet.default) if "default" in packet.overloads() else packet)
        )
    if overload == "default":
        return f"aten.{name}"
    setattr(getattr(_ATEN, name), overload, _quickest(operator))
    return str(operator)


def _quickest(operator: OpOverload) -> Callable[..., Any]:
    return _DIRECT_CALLS.get(operator, bare_call_of(operator))


@dataclass(eq=False, repr=False)
class Op(BoundSymbol):
    """A bound symbol that can run: `target` is an ATen operator or any other callable.

    A torch call as the user wrote it has no target, only subsymbols.
    """

    target: Callable[..., Any] | None = None
    site: Site = Site()
    mutates: tuple[str, ...] = ()  # the arguments that it writes into
    views: Mapping[str, str] = field(default_factory=dict)  # output -> the argument whose memory it shares
    keep: bool = False  # it has an effect beyond its outputs and its arguments
    reason: CastReason | None = None

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @classmethod
    def call(
        cls,
        target: Callable[..., Any] | None,
        args: Sequence[Any],
        output: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        site: Site = Site(),
        **more: Any,
    ) -> "Op":
        """`name` must be given, and be the target's alone, unless the target is an operator or a named function."""
        if "sym" not in more:
            is_operator = isinstance(target, OpOverload) and name is None
            name = name or getattr(target, "__name__", "")
            more["sym"] = _operator_symbol(target) if is_operator else Symbol(name, id=name)
        return cls(args=tuple(args), kwargs=dict(kwargs or {}), output=output, target=target, **more).at(site)

    @classmethod
    def cast(cls, source: Value, output: Value, **more: Any) -> "Op":
        """Thunder's `prims.convert_element_type`."""
        return cls.call(aten._to_copy.default, (source, output.dtype), output, sym=prims.convert_element_type, **more)

    @classmethod
    def wanted_cast(cls, source: Value, output: Value, **more: Any) -> "Op":
        """Torch's answer that a call needs `source` in another dtype. The autocast transform makes a cast of it."""
        dtype = {"dtype": output.meta.dtype}
        return cls.call(aten._to_copy.default, (source,), output, dtype, sym=_WANTED_CAST, **more)

    def at(self, site: Site) -> "Op":
        self.site, self.source_filename = site, site.filename
        self.source_positions = Positions(site.line, site.line, 0, 999) if site.line else None
        return self

    def from_bsym(self, **changes: Any) -> "Op":
        return Op(**{**{f.name: getattr(self, f.name) for f in fields(self)}, **changes})

    def renamed(self, renames: Mapping[str, Any]) -> "Op":
        """The same op on other arguments."""
        if not any(name in renames for name in self.reads):
            return self
        args, kwargs = map_leaves(
            lambda x: renames.get(x.name, x) if isinstance(x, Proxy) else x, (self.args, self.kwargs)
        )

        def new_name(name: str) -> str:
            return str(renames[name].name) if name in renames else name

        views = {output: new_name(base) for output, base in self.views.items()}
        return self.from_bsym(args=args, kwargs=kwargs, mutates=tuple(map(new_name, self.mutates)), views=views)

    @property
    def is_cast(self) -> bool:
        return self.sym is prims.convert_element_type

    @property
    def is_wanted_cast(self) -> bool:
        return self.sym is _WANTED_CAST

    @property
    def is_view(self) -> bool:
        """Whether it only gives new names to existing memory."""
        pure = not (self.mutates or self.keep) and isinstance(self.target, OpOverload)
        return pure and bool(self.views) and len(self.views) == len(self.outputs)

    @functools.cached_property
    def inputs(self) -> list[Named]:
        return [x for x in leaves((self.args, self.kwargs)) if isinstance(x, Proxy)]

    @functools.cached_property
    def outputs(self) -> list[Named]:
        return [x for x in leaves(self.output) if isinstance(x, Proxy)]

    @functools.cached_property
    def tensors(self) -> list[Value]:
        """Its tensor inputs and outputs."""
        return [x for x in (*self.inputs, *self.outputs) if isinstance(x, Value)]

    @functools.cached_property
    def reads(self) -> tuple[str, ...]:
        names = (name for x in self.inputs for name in (x.symbols if isinstance(x, Number) else (x.name,)))
        return tuple(dict.fromkeys(names))

    @functools.cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(x.name for x in self.outputs)

    @property
    def operator_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as `target` takes them."""
        return (self.args[:1], {"dtype": self.output.meta.dtype}) if self.is_cast else (self.args, self.kwargs)

    def _code(self, value: Any, objects: dict[str, Any]) -> str:
        if (text := _literal(value)) is not None:
            return text
        if isinstance(value, (list, tuple)):
            items = ", ".join(self._code(item, objects) for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        name = f"_{re.sub(r'[^A-Za-z]', '', type(value).__name__)}_{id(value):x}"
        objects[name] = value
        return name

    @functools.cached_property
    def _callee(self) -> str:
        if self.is_cast:
            return f"prims.{self.sym.name}"
        if isinstance(self.target, OpOverload) and self.sym is _operator_symbol(self.target):
            return _aten_name(self.target) or str(self.sym.name)
        return str(self.sym.name)

    @functools.cached_property
    def _printed(self) -> tuple[str, dict[str, Any]]:
        objects: dict[str, Any] = {}
        arguments = [self._code(arg, objects) for arg in self.args]
        arguments += [f"{key}={self._code(arg, objects)}" for key, arg in self.kwargs.items()]
        if self.sym is prims.python_del:
            return f"del {', '.join(arguments)}", objects
        if self.sym is prims.python_return:
            return f"return {arguments[0]}", objects
        line = f"{self._callee}({', '.join(arguments)})"
        if self.outputs:
            pattern = map_leaves(lambda x: x if isinstance(x, Proxy) else _IGNORED, self.output)
            line = f"{self._code(pattern, objects)} = {line}"
        notes = [f'{x.name}: "{x.type_string()}"' for x in self.outputs if len(self.outputs) == 1]
        notes += [self.reason.text] if self.reason else []
        return "  # ".join([line, *notes]), objects

    def _get_lines(self, indent: int, commented: bool = False) -> list[str]:
        lines = [*(f"# {line}" for line in self.header.splitlines()), self._printed[0]]
        return [f"{'  ' * indent}{'# ' * commented}{line}" for line in lines]

    def gather_ctxs(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if self.is_cast:
            return {}, _RUNNABLE_CASTS, {}
        if self.target is None:
            return {}, {}, self._printed[1]
        if self._callee.startswith("aten."):
            return {}, {"aten": _ATEN}, self._printed[1]
        direct = _quickest(self.target) if isinstance(self.target, OpOverload) else None
        return {}, {self.sym.name: direct or self.target}, self._printed[1]


_IGNORED = Number("_", ())
