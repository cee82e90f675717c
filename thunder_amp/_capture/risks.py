"""Ops that can fail on the values of tensors, inside a `try` that expects them to.

A call whose trace fails is made again eagerly, where the `except` works. That cannot be done once the trace has written
into an input, so a function that has both is not traced.
"""

import ast
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_amp._capture.python.frames import Frame
from thunder_amp._ir import Op, Site

_CHECKS = {"_linalg_check_errors": torch.linalg.LinAlgError, "_assert_async": RuntimeError, "_validate": ValueError}
_LOOK_UPS = ("index", "index_put", "index_put_", "index_select", "embedding", "take")


class _Risk(NamedTuple):
    error: type[Exception]
    filename: str
    line: int


class Risks:
    def __init__(self) -> None:
        self._found: dict[_Risk, tuple[Site, dict[str, Any]]] = {}  # with the op's site, and the line's globals

    def note(self, ops: Sequence[Op], site: Site, frames: Sequence[Frame]) -> None:
        for op in ops:
            name = getattr(getattr(op.target, "overloadpacket", op.target), "__name__", "")
            if error := _CHECKS.get(name) or (IndexError if name in _LOOK_UPS else None):
                for frame in frames:
                    if frame.positions and frame.positions.lineno:
                        risk = _Risk(error, frame.code.co_filename, frame.positions.lineno)
                        self._found.setdefault(risk, (site, frame.globals))

    def first_caught(self) -> Site | None:
        trees = {filename: _parsed(filename) for filename in {risk.filename for risk in self._found}}
        for risk, (site, namespace) in self._found.items():
            for caught in _caught_at(trees[risk.filename], risk.line, namespace):
                # Nearly every model looks something up, so only a clause that asks for that error counts.
                if issubclass(risk.error, caught) and (risk.error is not IndexError or issubclass(caught, LookupError)):
                    return site
        return None


def _parsed(filename: str) -> list[ast.Try]:
    source = "".join(linecache.getlines(filename))
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)] if "except" in source else []
    except SyntaxError:  # the file has been edited
        return []


def _caught_at(statements: list[ast.Try], line: int, namespace: dict[str, Any]) -> Iterator[type]:
    """The classes that are caught round a line, and not raised again."""
    for statement in statements:
        if statement.body[0].lineno <= line <= (statement.body[-1].end_lineno or line):
            for handler in statement.handlers:
                if not isinstance(handler.body[-1], ast.Raise):
                    yield from _classes(handler.type, namespace)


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
