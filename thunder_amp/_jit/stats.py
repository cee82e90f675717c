"""What `thunder.last_traces`, `cache_hits` and their like read."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from thunder_amp._jit.entry import Entry
from thunder_amp._jit.refusal import Reason


@dataclass
class Split:
    """How a call that no trace served was run. Both are by the paths of modules; the function's own is empty."""

    eager: dict[str, Reason] = field(default_factory=dict)
    compiled: dict[str, "Stats"] = field(default_factory=dict)
    has_warned: bool = False


class Stats:
    """Stands in for Thunder's CompileStats. A call sets two attributes; the rest is worked out when asked for."""

    def __init__(self) -> None:
        self.calls = 0  # those that ran a trace
        self.cache_misses = 0
        self.eager_calls = 0
        self.last_entry: Entry | None = None
        self.last_split: Split | None = None  # it counts only while there is no last entry
        self.last_sizes: dict[str, int] = {}  # the values of its symbols
        self.recompilations: list[str] = []  # why each compilation after the first happened
        self.last_compile_reasons: dict[str, list[str]] = defaultdict(list)

    @property
    def cache_hits(self) -> int:
        return max(self.calls - self.cache_misses, 0)

    @property
    def _without_entry(self) -> list[Any] | None:
        return None if self.last_split is None else []

    @property
    def last_traces(self) -> list[Any] | None:
        return self.last_entry.program.forward_traces if self.last_entry else self._without_entry

    @property
    def last_backward_traces(self) -> list[Any] | None:
        return self.last_entry.program.backward_traces if self.last_entry else self._without_entry

    @property
    def last_prologue_traces(self) -> list[Any] | None:
        return [self.last_entry.prologue] if self.last_entry else self._without_entry

    @property
    def last_epilogue_traces(self) -> list[Any] | None:
        return [self.last_entry.epilogue] if self.last_entry else None

    @property
    def last_interpreter_log(self) -> list[Any] | None:
        return self.last_entry.interpreter_log if self.last_entry else None

    @property
    def last_interpreted_instructions(self) -> list[dis.Instruction] | None:
        log = self.last_interpreter_log
        return None if log is None else [item for item in log if isinstance(item, dis.Instruction)]
