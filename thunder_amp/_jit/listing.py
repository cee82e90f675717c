"""Shows generated Python where Thunder expects a prologue or an epilogue trace."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from thunder.core.trace import TraceCtx, TraceProvenance

from thunder_amp._ir import wrapped

_GUARD = re.compile(r"(?P<indent> *)if not \((?P<condition>.*)\): (?P<action>return failed\[\d+\])")
_ENDS_IN_ADDRESS = re.compile(r"\b([A-Za-z]+)_[0-9a-f]{6,}\b")
_OPPOSITES = [(ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn)]
_NEGATED: dict[type, type] = {a: b for pair in _OPPOSITES for a, b in (pair, pair[::-1])}


class Listing(TraceCtx):
    """The lines as people would write them. That work is done only when somebody prints them."""

    def __init__(self, made_by: str, signature: str, lines: Sequence[str], constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.set_provenance(TraceProvenance(made_by))
        self._signature, self._lines, self._constants = signature, lines, constants

    def python(self, **_: Any) -> str:
        body = "\n".join(f"  {_without_double_negation(line)}" for line in self._lines)
        text = f"{self._provenance}\ndef {self._signature}:\n{_without_addresses(body, self._constants)}"
        return "\n".join(map(wrapped, text.split("\n")))


def _without_double_negation(line: str) -> str:
    if (guard := _GUARD.fullmatch(line)) is None:
        return line
    failure: ast.expr
    match ast.parse(f"({guard['condition']})", mode="eval").body:
        case ast.UnaryOp(ast.Not(), failure):
            pass
        case ast.Compare(left, [op], right) if type(op) in _NEGATED:
            failure = ast.Compare(left, [_NEGATED[type(op)]()], right)
        case condition:
            failure = ast.UnaryOp(ast.Not(), condition)
    return f"{guard['indent']}if {ast.unparse(failure)}: {guard['action']}"


def _without_addresses(code: str, constants: Mapping[str, Any]) -> str:
    """Constants that are called alike are numbered."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()

    def shown(found: re.Match[str]) -> str:
        if type(constants.get(found[0])) is float:
            return repr(constants[found[0]])
        if found[0] in constants and found[0] not in names:
            label = _label(constants[found[0]], kind=found[1])
            counts[label] += 1
            names[found[0]] = label if counts[label] == 1 else f"{label}_{counts[label]}"
        return names.get(found[0], found[0])

    return _ENDS_IN_ADDRESS.sub(shown, code)


def _label(value: Any, kind: str) -> str:
    if issubclass(type(value), (type, FunctionType, BuiltinFunctionType, ModuleType)):
        return _as_name(getattr(value, "__qualname__", None) or value.__name__)
    if type(value) is dict and type(module := value.get("__name__")) is str:
        return f"globals_of_{_as_name(module)}"
    return f"known_{kind}"


def _as_name(dotted: str) -> str:
    return re.sub(r"\W+", "_", dotted)
