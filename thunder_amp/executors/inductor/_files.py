"""A kernel for the CPU as files: built on all cores, and loaded by any process without Inductor."""

import ast
import collections
import math
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_amp import _buffers
from thunder_amp._fusion import Kernel, Slot, are_more_coming, in_thread
from thunder_amp._torch import inductor

# A file costs the compiler as much as three or four of the kernels in it.
_WORTH_A_FILE, _MOST_IN_ONE_FILE = 6, 8
_POLL_SECONDS = 0.02

Module = tuple[str, str]  # a path, and the name of a module in that file


@dataclass(frozen=True)
class Files:
    code: str  # Python that defines `call`, which makes the results and calls the modules' functions
    modules: dict[str, Module]  # by the code's names for them
    constants: dict[str, torch.Tensor]
    largest_bytes: float

    def load(self) -> Kernel:
        inductor.define_ops_for(self.code)
        namespace: dict[str, Any] = {name: inductor.load_kernel(*module) for name, module in self.modules.items()}
        exec(compile(self.code, "<Inductor's wrapper>", "exec"), namespace)
        namespace.update(self.constants)
        if self.largest_bytes >= _buffers.LEAST_BYTES:
            namespace["empty_strided_cpu"] = _buffers.empty_strided
        call = namespace["call"]
        return lambda *args: call(list(args))


def build(wrapper: str, constants: dict[str, torch.Tensor], largest_bytes: float) -> "Future[Files]":
    """`wrapper` is the module that Inductor wrote, with the C++ inside it."""
    statements, building = [], {}
    for statement in ast.parse(wrapper).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [argtypes, source])):
                building[name] = _queue.submit(ast.literal_eval(argtypes), ast.literal_eval(source))
            case _:
                statements.append(statement)
    code = "\n".join(map(ast.unparse, _needed_for("call", statements)))
    return in_thread(lambda: Files(code, {name: x.result() for name, x in building.items()}, constants, largest_bytes))


def _needed_for(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The others import much of Inductor."""
    names, needed = {name}, []
    for statement in reversed(statements):
        if not names.isdisjoint(_defined_by(statement)):
            needed.append(statement)
            names.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    return needed[::-1]


def _defined_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
            return [name]
    return []


class _Source(NamedTuple):
    argtypes: list[str]
    text: str
    slot: Slot
    built: "Future[Module]"


class _Queue:
    """Each core takes its share of the sources that wait, and builds them as one file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: collections.deque[_Source] = collections.deque()
        self._builders = 0
        self._has_begun = False  # the first source goes at once, as it has the shared headers compiled

    def submit(self, argtypes: list[str], text: str) -> "Future[Module]":
        source = _Source(argtypes, text, Slot(argtypes, text), Future())
        if (stored := source.slot.read()) is not None and os.path.exists(stored[0]):
            source.built.set_result(stored)
            return source.built
        cores = inductor.compile_threads()
        with self._lock:
            self._waiting.append(source)
            if self._builders < cores:
                in_thread(self._work, cores)
                self._builders += 1
        return source.built

    def _work(self, cores: int) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._builders -= 1
                    return
                sources = [self._waiting.popleft() for _ in range(self._share(cores))]
                self._has_begun = True
            if sources:
                _build(sources)
            else:
                time.sleep(_POLL_SECONDS)

    def _share(self, cores: int) -> int:
        count = len(self._waiting)
        if self._has_begun and are_more_coming():
            return _WORTH_A_FILE if count >= _WORTH_A_FILE else 0
        return min(math.ceil(count / cores), _MOST_IN_ONE_FILE)


def _build(sources: list[_Source]) -> None:
    try:
        modules = inductor.build_kernels([(source.argtypes, source.text) for source in sources])
    except Exception as error:
        if len(sources) == 1:
            sources[0].built.set_exception(error)
        else:  # the others need not fail with the one that is at fault
            for source in sources:
                _build([source])
        return
    for source, module in zip(sources, modules, strict=True):
        source.slot.write(module)
        source.built.set_result(module)


_queue = _Queue()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queue.__init__)  # type: ignore[misc]
