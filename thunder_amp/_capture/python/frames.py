"""Runs Python frames on Thunder's bytecode interpreter, with a `Machine` deciding what touches an object."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from thunder.core import interpreter
from thunder.core.interpreter import INTERPRETER_SIGNALS, InterpreterFrame, InterpreterStack, Py_NULL

from thunder_amp._capture.python.opcodes import Opcodes
from thunder_amp._errors import UnsupportedError
from thunder_amp._patches.interpreter import SteeredContext

if TYPE_CHECKING:
    from thunder_amp._capture.python.machine import Machine

_RAISED = INTERPRETER_SIGNALS.EXCEPTION_RAISED
_NULL = Py_NULL()
# An interpreted frame takes about ten real ones.
_RECURSION_LIMIT = 6000


class _Stack(InterpreterStack):
    """Thunder's value stack without the records of provenance, for which we have no use."""

    def append(self, value: Any, /) -> None:
        self._stack.append(value)

    def pop(self) -> Any:
        return self._stack.pop()

    def __getitem__(self, key: Any, /) -> Any:
        return self._stack[key]

    def __setitem__(self, key: Any, value: Any, /) -> None:
        self._stack[key] = value


# On one line, since Pythons differ in which instruction a new generator is at.
_NOTHING = (lambda: (yield)).__code__


class _Thrown(Generator[Any, Any, Any]):
    """Takes a generator's place in `yield from`, so that the next step throws `error` into it."""

    def __init__(self, generator: Generator[Any, Any, Any], error: BaseException) -> None:
        self._generator, self._errors = generator, [error]

    def send(self, value: Any, /) -> Any:
        return self._generator.throw(self._errors.pop()) if self._errors else self._generator.send(value)

    def throw(self, error: Any, /, *_: Any) -> Any:
        return self._generator.throw(error)


class Frame(InterpreterFrame):
    thrown: BaseException | None = None  # to be raised where a generator resumes

    @property
    def line(self) -> int | None:
        return self.positions.lineno if self.positions else None

    def placed(self, code: CodeType) -> CodeType:
        """Code of one line, made to seem this frame's."""
        line = self.line or self.code.co_firstlineno
        return code.replace(co_filename=self.code.co_filename, co_name=self.code.co_name, co_firstlineno=line)

    def is_delegating(self) -> bool:
        """Whether it is suspended in a `yield from`."""
        if "YIELD_FROM" in dis.opmap:
            return bool(self.inst.opname == "YIELD_FROM")
        return bool(self.code.co_code[self.inst.offset + 3] & 2)  # the argument of the RESUME that follows

    def get_or_make_python_frame(self) -> FrameType:
        """A real frame at this line, for tracebacks. Thunder starts a thread for each."""
        frame: FrameType = FunctionType(self.placed(_NOTHING), {})().gi_frame
        return frame


@functools.lru_cache(maxsize=4096)
def _binder(names: tuple[str, ...], positional_only: int, positional: int, keyword_only: int, flags: int) -> CodeType:
    """Code with the given signature that returns its arguments, so that Python itself binds them."""
    names = tuple(name if name.isidentifier() else f"_{index}" for index, name in enumerate(names))
    rest = list(names[positional + keyword_only :])
    parameters = list(names[:positional])
    if positional_only:
        parameters.insert(positional_only, "/")
    if flags & inspect.CO_VARARGS or keyword_only:
        parameters.append("*" + (rest.pop(0) if flags & inspect.CO_VARARGS else ""))
    parameters += [*names[positional : positional + keyword_only], *(f"**{name}" for name in rest)]
    code: CodeType = eval(f"lambda {', '.join(parameters)}: [{', '.join(names)}]").__code__
    return code


def _bind(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    code = function.__code__
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + flags.bit_count()
    signature = code.co_varnames[:count], code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount, flags
    binder = FunctionType(_binder(*signature), {}, function.__name__, function.__defaults__)
    binder.__kwdefaults__, binder.__qualname__ = function.__kwdefaults__, function.__qualname__
    values: list[Any] = binder(*args, **kwargs)
    return values


def _local_slots(function: FunctionType, arguments: list[Any]) -> list[Any]:
    """A new frame's variables, laid out as this Python lays them out."""
    code = function.__code__
    slots = arguments + [_NULL] * (code.co_nlocals - len(arguments))
    for name in code.co_cellvars:
        if "MAKE_CELL" not in dis.opmap:
            slots.append(CellType(slots[code.co_varnames.index(name)]) if name in code.co_varnames else CellType())
        elif name not in code.co_varnames:
            slots.append(_NULL)
    return slots + list(function.__closure__ or ())


class Frames:
    def __init__(self, machine: "Machine", record_history: bool) -> None:
        self._machine = machine
        self._compile_context = SteeredContext(
            self._step, self._signalling(machine.call), self._signalling(machine.load_global)
        )
        self.runtime = interpreter.InterpreterRuntimeCtx(record_history=record_history, debug_log=None)
        self.runtime._original_callsite = None  # it would keep the caller's frame alive
        self._running = False
        self._handlers = Opcodes(machine).handlers

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        self._running = True
        try:
            with interpreter.interpreter_ctx(self._compile_context, self.runtime):
                yield
        finally:
            self._running = False
            sys.setrecursionlimit(limit)

    @property
    def stack(self) -> list[Frame]:
        frames: list[Frame] = self.runtime.frame_stack
        return frames

    def _signal(self, error: BaseException) -> INTERPRETER_SIGNALS:
        """Thunder's handlers expect a signal where Python would raise."""
        self._machine.note_failure(error)
        self.runtime.curexc = error
        return _RAISED

    def _signalling(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return fn(*args, **kwargs)
            except BaseException as error:
                return self._signal(error)

        return call

    def run(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = function.__code__
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise UnsupportedError(f"{function.__qualname__} is asynchronous.")
        slots = _local_slots(function, _bind(function, args, kwargs))
        frame = Frame(code, function.__qualname__, function.__module__, function.__globals__, {}, localsplus=slots)
        frame.interpreter_stack = _Stack()
        if not code.co_flags & inspect.CO_GENERATOR:
            return self._resume(frame)[0]
        if "RETURN_GENERATOR" in dis.opmap:
            self._resume(frame)
        return self._generate(frame)

    def _resume(self, frame: Frame, *sent: Any) -> tuple[Any, INTERPRETER_SIGNALS]:
        frame.interpreter_stack._stack.extend(sent)
        # The garbage collector may close a generator while another exception is on its way up.
        pending = self.runtime.curexc
        result, status = interpreter._run_frame(frame, self._compile_context, self.runtime)
        error, self.runtime.curexc = self.runtime.curexc, pending
        if status is _RAISED:
            raise error
        return result, status

    def _generate(self, frame: Frame) -> Generator[Any, Any, Any]:
        """Unlike Thunder's own generators, this one takes `throw` and `close`, which `contextmanager` needs."""
        sent = None
        while True:
            result, status = self._resume(frame, sent)
            if status is INTERPRETER_SIGNALS.RETURN_VALUE:
                return result
            try:
                sent = yield result
            except BaseException as error:
                if not self._running:  # collected after the trace has ended
                    raise
                sent, stack = None, frame.interpreter_stack._stack
                if frame.is_delegating() and isinstance(stack[-1], Generator) and type(error) is not GeneratorExit:
                    stack[-1] = _Thrown(stack[-1], error)
                else:
                    frame.thrown = error

    def _step(self, instruction: dis.Instruction, /, **state: Any) -> Any:
        frame = state["frame"]
        try:
            if frame.thrown is not None:
                error, frame.thrown = frame.thrown, None
                raise error
            if (ours := self._handlers.get(instruction.opname)) is not None:
                if ours(instruction, frame.interpreter_stack._stack, frame) is not NotImplemented:
                    return None
            if (handler := interpreter._default_opcode_handler_map.get(instruction.opname)) is None:
                raise UnsupportedError(f"Thunder's interpreter lacks the instruction {instruction.opname}.")
            return handler(instruction, **state)
        except BaseException as error:
            return self._signal(error)
