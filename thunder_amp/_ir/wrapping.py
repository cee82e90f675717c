"""Shortens the long lines of a printed trace. It stays the Python that runs."""

import re

WIDTH = 120
_TOKENS = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|  \#.*|, |.""")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_QUOTED_SOURCE = re.compile(r"^( *# )(?:.*[/\\](?:site|dist)-packages[/\\])?(.+?:\d+:) \t[ \t]*")


def with_short_source(line: str) -> str:
    """A comment that quotes a source line loses the line's indentation, and the folder that packages are in."""
    return _QUOTED_SOURCE.sub(r"\1\2 ", line)


def wrapped(line: str) -> str:
    """Broken after commas inside brackets. A comment stays on the last piece."""
    code = line.lstrip()
    if len(line) <= WIDTH or code.startswith("#"):
        return line
    indent = line[: len(line) - len(code)]
    if code.startswith("del "):
        code = f"del ({code.removeprefix('del ')},)"
    code, comment = _without_comment(code)
    first, *others = _pieces(code)
    lines = [indent + first]
    for piece in others:
        if len(lines[-1]) + len(piece.rstrip()) > WIDTH:
            lines[-1] = lines[-1].rstrip()
            lines.append(f"{indent}    ")
        lines[-1] += piece
    return "\n".join(lines) + comment


def _without_comment(code: str) -> tuple[str, str]:
    last = _TOKENS.findall(code)[-1]
    return (code.removesuffix(last), last) if last.startswith("  #") else (code, "")


def _pieces(code: str) -> list[str]:
    pieces, depth = [""], 0
    for token in _TOKENS.findall(code):
        pieces[-1] += token
        depth += (token in _OPENING) - (token in _CLOSING)
        if token == ", " and depth:
            pieces.append("")
    return pieces
