"""The numbers of a region as its kernel sees them: sums and products of terms that Python works out beforehand.

After two strided convolutions a length is `1 + (s0 - 1) // 4`, and a compiler's algebra can take minutes over the
strides that are made of it. So each rounded division, remainder, maximum and minimum is a term of its own.
"""

import ast
import builtins
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from thunder_amp._ir import SIZE_FUNCTIONS, Number

_ROUNDINGS = ("math.floor", "math.ceil", "math.trunc")


class Terms:
    def __init__(self, numbers: Iterable[Number]) -> None:
        self._names: dict[Number, str] = {}
        self._over_terms: dict[Number, Number] = {}
        for number in dict.fromkeys(numbers):
            code, found = _split(number.name)
            names = [self._names.setdefault(Number(x, number.symbols), f"term{len(self._names)}") for x in found]
            self._over_terms[number] = Number(code.format(*names), tuple(names))

    def values(self, symbols: Mapping[str, int]) -> list[Any]:
        return [term.evaluate(symbols) for term in self._names]

    def evaluate(self, values: Sequence[Any], number: Any) -> Any:
        """A number of the region, from the values of the terms. Anything else is returned as it is."""
        if not isinstance(number, Number):
            return number
        return self._over_terms[number].evaluate(dict(zip(self._names.values(), values, strict=True)))


@functools.lru_cache(maxsize=4096)
def _split(code: str) -> tuple[str, list[str]]:
    """The code with `{0}`, `{1}`, ... in place of its terms, and the terms."""
    splitter = _Splitter()
    return ast.unparse(splitter.visit(ast.parse(code, mode="eval"))), splitter.terms


class _Splitter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.terms: list[str] = []

    def _term(self, node: ast.expr) -> ast.expr:
        self.terms.append(ast.unparse(node))
        return ast.Name(f"{{{len(self.terms) - 1}}}")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in SIZE_FUNCTIONS or hasattr(builtins, node.id) else self._term(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_term = isinstance(node.op, (ast.FloorDiv, ast.Mod)) and _is_always_int(node)
        return self._term(node) if is_term else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self._term(node) if _is_always_int(node) else self.generic_visit(node)


def _is_always_int(node: ast.expr) -> bool:
    """Whether it is an int, whatever its symbols are."""
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        return function in _ROUNDINGS or (function in ("max", "min") and all(map(_is_always_int, node.args)))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        return _is_always_int(node.left) and isinstance(node.right, ast.Constant) and _is_always_int(node.right)
    if isinstance(node, ast.BinOp):
        return not isinstance(node.op, ast.Div) and _is_always_int(node.left) and _is_always_int(node.right)
    if isinstance(node, ast.UnaryOp):
        return _is_always_int(node.operand)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)
