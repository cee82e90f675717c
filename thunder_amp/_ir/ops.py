"""One line of a trace: what it calls, what it reads and writes, and where it came from."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from thunder.core import prims
from thunder.core.codeutils import Positions
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, Symbol

from thunder_amp._ir.sites import CastReason, Site
from thunder_amp._ir.spelling import ATEN, RUNNABLE_CASTS, aten_name, code_for, operator_symbol
from thunder_amp._ir.trees import leaves, map_leaves
from thunder_amp._ir.values import Named, Number, Value
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import quickest

aten = torch.ops.aten

_NOWHERE = Site()
_WANTED_CAST = Symbol("wanted_by_autocast", id="wanted_by_autocast")
_IGNORED = Number("_", ())  # printed for a result that has no name


@dataclass(eq=False, repr=False)
class Op(BoundSymbol):
    """A bound symbol that can run: `target` is an ATen operator or any other callable.

    A torch call as the user wrote it has no target, only subsymbols.
    """

    target: Callable[..., Any] | None = None
    site: Site = _NOWHERE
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
        site: Site = _NOWHERE,
        **more: Any,
    ) -> "Op":
        """`name` must be given, and be the target's alone, unless the target is an operator or a named function."""
        if "sym" not in more:
            is_operator = isinstance(target, OpOverload) and name is None
            name = name or getattr(target, "__name__", "")
            more["sym"] = operator_symbol(target) if is_operator else Symbol(name, id=name)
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
    def is_float_cast(self) -> bool:
        return self.is_cast and all(x.meta.dtype.is_floating_point for x in self.tensors)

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

    @functools.cached_property
    def _callee(self) -> str:
        if self.is_cast:
            return f"prims.{self.sym.name}"
        if isinstance(self.target, OpOverload) and self.sym is operator_symbol(self.target):
            return aten_name(self.target) or str(self.sym.name)
        return str(self.sym.name)

    @functools.cached_property
    def _printed(self) -> tuple[str, dict[str, Any]]:
        objects: dict[str, Any] = {}
        arguments = [code_for(arg, objects) for arg in self.args]
        arguments += [f"{key}={code_for(arg, objects)}" for key, arg in self.kwargs.items()]
        if self.sym is prims.python_del:
            return f"del {', '.join(arguments)}", objects
        if self.sym is prims.python_return:
            return f"return {arguments[0]}", objects
        line = f"{self._callee}({', '.join(arguments)})"
        if self.outputs:
            pattern = map_leaves(lambda x: x if isinstance(x, Proxy) else _IGNORED, self.output)
            line = f"{code_for(pattern, objects)} = {line}"
        notes = [f'{x.name}: "{x.type_string()}"' for x in self.outputs if len(self.outputs) == 1]
        notes += [self.reason.text] if self.reason else []
        return "  # ".join([line, *notes]), objects

    def _get_lines(self, indent: int, commented: bool = False) -> list[str]:
        lines = [*(f"# {line}" for line in self.header.splitlines()), self._printed[0]]
        margin = "  " * indent + ("# " if commented else "")
        return [margin + line for line in lines]

    def gather_ctxs(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if self.is_cast:
            return {}, RUNNABLE_CASTS, {}
        if self.target is None:
            return {}, {}, self._printed[1]
        if self._callee.startswith("aten."):
            return {}, {"aten": ATEN}, self._printed[1]
        direct = quickest(self.target) if isinstance(self.target, OpOverload) else None
        return {}, {self.sym.name: direct or self.target}, self._printed[1]


def flat(calls: Iterable[Op]) -> Iterator[Op]:
    """Each line's subsymbols, or else the line itself."""
    for call in calls:
        yield from call.subsymbols or [call]
