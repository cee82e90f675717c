"""What all reports share: one content, shown in a terminal, in a notebook or as plain data."""

import dataclasses
import html
import io
import itertools
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._policy import Policy
from thunder_amp._spellings import dtype_name

WORST_SHOWN = 8  # rows of a table that has the worst first
_SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # one that ends in ">" is aligned to the right
    rows: Sequence[Sequence[str]]
    note: str = ""
    headed: bool = False  # in a terminal, the first column is too long, and becomes a line above its rows


class Report:
    def _headline(self) -> str:
        raise NotImplementedError

    def _sections(self) -> Iterable[str | Table]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The whole report as dicts, lists, strings and finite numbers, ready for JSON."""
        data: dict[str, Any] = _plain(self)
        return data

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.text import Text  # as Text, brackets in the user's names are no markup

        yield Text(self._headline(), style="bold")
        for section in self._sections():
            if isinstance(section, str):
                yield Text(section)
                continue
            yield Text(f"\n{section.title}", style="bold")
            yield from _grids(section, options.max_width)
            if section.note:
                yield Text(section.note, style="dim")

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        width = shutil.get_terminal_size((200, 0)).columns
        Console(file=text, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        def cells(tag: str, row: Sequence[str], columns: Sequence[str]) -> str:
            sides = ["right" if name.endswith(">") else "left" for name in columns]
            pairs = zip(row, sides, strict=True)
            return "".join(f'<{tag} style="text-align:{side}">{html.escape(x)}</{tag}>' for x, side in pairs)

        parts = [f"<p><b>{html.escape(self._headline())}</b></p>"]
        for section in self._sections():
            if isinstance(section, str):
                parts.append(f'<p style="white-space:pre-wrap">{html.escape(section)}</p>')
                continue
            head = cells("th", [name.rstrip(">") for name in section.columns], section.columns)
            body = "".join(f"<tr>{cells('td', row, section.columns)}</tr>" for row in section.rows)
            parts.append(f"<h4>{html.escape(section.title)}</h4><table><tr>{head}</tr>{body}</table>")
            if section.note:
                parts.append(f"<p>{html.escape(section.note)}</p>")
        return f"<div>{''.join(parts)}</div>"


def _grids(table: Table, room: int) -> Iterator[Any]:
    from rich.padding import Padding
    from rich.table import Table as Grid
    from rich.text import Text

    first = int(table.headed)
    names = [name.rstrip(">") for name in table.columns]
    widths = [
        max(len(line) for cell in cells for line in cell.split("\n")) for cells in zip(names, *table.rows, strict=True)
    ]

    while sum(width + 2 for width in widths[first:]) > room and max(widths[first:]) > 4:
        widths[widths.index(max(widths[first:]), first)] -= 1  # fold the long texts, never the numbers

    def grid(rows: Iterable[Sequence[str]], style: str = "") -> Any:
        result = Grid.grid(padding=(0, 2, 0, 0))
        for name, width in zip(table.columns[first:], widths[first:], strict=True):
            result.add_column(justify="right" if name.endswith(">") else "left", overflow="fold", width=width)
        for row in rows:
            result.add_row(*(Text(cell, style) for cell in row[first:]))
        return Padding(result, (0, 0, 0, 2), expand=False)

    yield grid([names], "dim")
    for heading, rows in itertools.groupby(table.rows, key=lambda row: row[:first]):
        yield from (Text(text, "cyan") for text in heading)
        yield grid(rows)


def _plain(value: Any) -> Any:
    if isinstance(value, Policy):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such number
    return value


def short(dtype: torch.dtype | None) -> str:
    name = dtype_name(dtype)
    return _SHORT.get(name, name)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def place(module: str | None) -> str:
    return module or "(top level)"


def line_of(filename: str | None, line: int | None) -> str:
    return f"{os.path.basename(filename)}:{line}" if filename else ""


def pattern(paths: Iterable[str]) -> str:
    """One glob for paths that differ only in their numbers."""
    parts = zip(*(path.split(".") for path in paths), strict=True)
    return ".".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def family(path: str) -> str:
    """Equal for the same place in each of a stack of layers. The members of a top-level Sequential are no stack."""
    first, *rest = path.split(".")
    return ".".join([first, *("#" if part.isdigit() else part for part in rest)])
