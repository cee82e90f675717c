"""Lets a driver of our own steer Thunder's bytecode interpreter. Other users of the interpreter see no change."""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

from thunder.core import interpreter


class SteeredContext(interpreter.InterpreterCompileCtx):
    """A compile context whose `dispatch` decides how every call is made and `lookup` how a global is read."""

    def __init__(self, opcodes: Callable[..., Any], dispatch: Callable[..., Any], lookup: Callable[..., Any]) -> None:
        super().__init__(opcode_interpreter=opcodes, fn_lookaside=lambda *_, **__: None, callbacks={})
        self.dispatch, self.lookup = dispatch, lookup


def _mend_calls_that_no_lookaside_sees() -> None:
    """Thunder unpacks methods, by interpreting more Python, before it asks for a lookaside."""
    stock = interpreter._interpret_call

    def interpret_call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = interpreter.get_interpretercompilectx()
        return (context.dispatch if type(context) is SteeredContext else stock)(fn, *args, **kwargs)

    interpreter._interpret_call = interpret_call


def _mend_slow_globals() -> None:
    """Thunder interprets up to three Python frames for each global that it reads."""
    stock = interpreter.globals_lookup

    def globals_lookup(namespace: Any, name: Any) -> Any:
        context = interpreter.get_interpretercompilectx()
        return (context.lookup if type(context) is SteeredContext else stock)(namespace, name)

    interpreter.globals_lookup = globals_lookup


def _mend_repeated_disassembly() -> None:
    """Thunder disassembles a function each time that it enters or resumes it."""

    @functools.lru_cache(maxsize=2048)
    def instructions(identity: int, code: types.CodeType) -> tuple[dis.Instruction, ...]:
        return tuple(dis.get_instructions(code))

    # Code objects that are equal may hold different constants (0 and 0.0 in nested code), hence the identity.
    interpreter.dis = types.SimpleNamespace(
        **{**vars(dis), "get_instructions": lambda code: instructions(id(code), code)}
    )


_mend_calls_that_no_lookaside_sees()
_mend_slow_globals()
_mend_repeated_disassembly()
