"""Ops that can fail on the values of tensors, inside a `try` that expects them to.

A call whose trace fails is made again eagerly, where the `except` works. For that the trace must keep the op, and the
random numbers that it has drawn must be put back. It cannot be done once the trace has written into an input, so a
function that has both is not traced.
"""

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from thunder_amp._capture.python.frames import Frame
from thunder_amp._capture.python.torch_api import validate
from thunder_amp._ir import Op, Site, flat
from thunder_amp._torch.overloads import is_random
from thunder_amp._torch.pytree import tree_leaves

aten = torch.ops.aten

_CHECKS: dict[Any, type[Exception]] = {
    aten._linalg_check_errors: torch.linalg.LinAlgError,
    aten._assert_async: RuntimeError,
    aten.multinomial: RuntimeError,
    validate: ValueError,
}
_LOOK_UPS: dict[Any, type[Exception]] = {
    **dict.fromkeys((aten.index, aten.index_put, aten.index_put_, aten.index_select, aten.take), IndexError),
    **dict.fromkeys((aten.embedding, aten.nll_loss_forward), IndexError),
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_), RuntimeError),
}


class _Line(NamedTuple):
    """One that leads to an op which may raise `error`."""

    filename: str
    number: int
    error: type[Exception]
    is_look_up: bool


@dataclass
class _Risk:
    site: Site  # that of the first op
    namespace: dict[str, Any]  # the line's globals
    ops: list[Op] = field(default_factory=list)


class Risks:
    def __init__(self) -> None:
        self._found: dict[_Line, _Risk] = {}

    def note(self, ops: Sequence[Op], site: Site, frames: Sequence[Frame]) -> None:
        for op in ops:
            function = getattr(op.target, "overloadpacket", op.target)
            if error := _CHECKS.get(function) or _LOOK_UPS.get(function):
                for frame in frames:
                    may_catch = getattr(frame.code, "co_exceptiontable", True)  # Python 3.10 has none
                    if may_catch and frame.line:
                        line = _Line(frame.code.co_filename, frame.line, error, function in _LOOK_UPS)
                        self._found.setdefault(line, _Risk(site, frame.globals)).ops.append(op)

    def _caught(self) -> Iterator[tuple[_Line, _Risk, type]]:
        for line, risk in self._found.items():
            for caught in _caught_at(line, risk.namespace):
                if issubclass(line.error, caught):
                    yield line, risk, caught

    def keep_expected(self) -> Site | None:
        """Keep the ops whose errors are waited for, whether or not their results are used. Gives the first's site."""
        first = None
        for line, risk, caught in self._caught():
            # Nearly every model looks something up, so a wide clause further out says nothing about that.
            is_beside = (line.filename, line.number) == (risk.site.filename, risk.site.line)
            if not line.is_look_up or is_beside or issubclass(caught, LookupError):
                first = first or risk.site
                for op in risk.ops:
                    op.keep = True
        return first

    def generators_to_restore(self, calls: Sequence[Op]) -> list[torch.Generator]:
        """Those that the trace of `calls` may have drawn from when an error comes that the function catches."""
        if not any(self._caught()):
            return []
        generators = []
        for op in flat(calls):
            if is_random(op.target) or not hasattr(op.target, "tags"):  # an opaque call has none, nor has seeding
                gpus = (x.meta.device.index for x in op.tensors if x.meta.device.type == "cuda")
                generators += [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
                generators += [x for x in tree_leaves((op.args, op.kwargs)) if isinstance(x, torch.Generator)]
        return list(dict.fromkeys(generators))


class _Catch(NamedTuple):
    lines: range
    classes: list[ast.expr | None]


@functools.lru_cache(maxsize=64)
def _catches_in(source: str) -> list[_Catch]:
    """The `except` clauses that do not raise again, and the uses of `contextlib.suppress`."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has been edited
        return []
    catches = []
    for node in nodes:
        classes: list[ast.expr | None]
        if isinstance(node, ast.Try):
            classes = [handler.type for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        elif isinstance(node, ast.With):
            calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
            classes = [x for call in calls if ast.unparse(call.func).endswith("suppress") for x in call.args]
        else:
            continue
        catches.append(_Catch(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1), classes))
    return catches


def _caught_at(line: _Line, namespace: dict[str, Any]) -> Iterator[type]:
    source = "".join(linecache.getlines(line.filename))
    for catch in _catches_in(source) if "except" in source or "suppress(" in source else ():
        if line.number in catch.lines:
            for expression in catch.classes:
                yield from _classes(expression, namespace)


def _classes(expression: ast.expr | None, namespace: dict[str, Any]) -> Iterator[type]:
    if expression is None:
        yield BaseException
    elif isinstance(expression, ast.Tuple):
        for part in expression.elts:
            yield from _classes(part, namespace)
    elif isinstance(expression, (ast.Name, ast.Attribute)):
        try:
            found = eval(ast.unparse(expression), namespace)
        except (NameError, AttributeError):  # a local variable, which may hold any class
            found = (BaseException, LookupError)
        yield from found if isinstance(found, tuple) else (found,)
