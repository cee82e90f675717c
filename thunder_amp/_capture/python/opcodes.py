"""The instructions whose handlers in Thunder would bypass the machine, take a long way round, or are wrong."""

import dis
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunder.core.interpreter import InterpreterFrame

from thunder_amp._capture.python import polyfills
from thunder_amp._capture.python.operators import operate

if TYPE_CHECKING:
    from thunder_amp._capture.python.machine import Machine

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
# In the order of BINARY_OP's argument, where the in-place forms follow these; with their names in Python 3.10.
ARITHMETIC = {
    "add": "ADD",
    "and": "AND",
    "floordiv": "FLOOR_DIVIDE",
    "lshift": "LSHIFT",
    "matmul": "MATRIX_MULTIPLY",
    "mul": "MULTIPLY",
    "mod": "MODULO",
    "or": "OR",
    "pow": "POWER",
    "rshift": "RSHIFT",
    "sub": "SUBTRACT",
    "truediv": "TRUE_DIVIDE",
    "xor": "XOR",
}
_BINARY_OPS = [prefix + name for prefix in ("", "i") for name in ARITHMETIC]
_JUMPS = [name for name in dis.opmap if "JUMP" in name]
# The flags by which `match` knows a type.
_SEQUENCE, _MAPPING = 1 << 5, 1 << 6


class Opcodes:
    def __init__(self, machine: "Machine") -> None:
        self._machine = machine
        # One that returns NotImplemented leaves the rest of the work to Thunder's.
        self.handlers: dict[str, Callable[..., Any]] = {
            "BINARY_OP": lambda instruction, *rest: self._arithmetic(_BINARY_OPS[instruction.arg], instruction, *rest),
            **{f"BINARY_{op}": functools.partial(self._arithmetic, name) for name, op in ARITHMETIC.items()},
            **{f"INPLACE_{op}": functools.partial(self._arithmetic, f"i{name}") for name, op in ARITHMETIC.items()},
            "COMPARE_OP": self._compare,
            "IS_OP": self._is,
            "CONTAINS_OP": self._contains,
            "BINARY_SUBSCR": self._subscript,
            "BINARY_SLICE": functools.partial(self._sliced, self._subscript),
            "STORE_SUBSCR": self._store_subscript,
            "STORE_SLICE": functools.partial(self._sliced, self._store_subscript),
            "STORE_ATTR": self._store_attribute,
            "STORE_DEREF": self._store_cell,
            "CALL_FUNCTION_EX": self._unpack_arguments,
            "DICT_MERGE": self._unpack_keywords,
            "DICT_UPDATE": functools.partial(self._update, dict),
            "SET_UPDATE": functools.partial(self._update, set),
            **dict.fromkeys(("BUILD_SET", "BUILD_MAP", "SET_ADD", "MAP_ADD"), self._hash_keys),
            **dict.fromkeys(("FORMAT_SIMPLE", "FORMAT_WITH_SPEC"), self._format),
            "MATCH_SEQUENCE": functools.partial(self._match_type, _SEQUENCE),
            "MATCH_MAPPING": functools.partial(self._match_type, _MAPPING),
            "MATCH_CLASS": self._match_class,
            "FOR_ITER": self._iterate,
            **dict.fromkeys(_JUMPS, self._jump),
            "CALL_INTRINSIC_1": self._leave_generator,
            "CLEANUP_THROW": self._raise,
        }

    def _arithmetic(self, name: str, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        stack[-2:] = [operate(self._machine, name, *stack[-2:])]

    def _compare(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        result = operate(self._machine, _COMPARISONS[instruction.argval].__name__, *stack[-2:])
        stack[-2:] = [self._machine.call(bool, result) if instruction.argrepr.startswith("bool") else result]

    def _is(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        stack[-2:] = [self._machine.call(operator.is_, *stack[-2:]) != bool(instruction.arg)]

    def _contains(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        stack[-2:] = [self._machine.call(operator.contains, stack[-1], stack[-2]) != bool(instruction.arg)]

    def _subscript(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        stack[-2:] = [self._machine.call(operator.getitem, *stack[-2:])]

    def _store_subscript(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        self._machine.call(operator.setitem, stack[-2], stack[-1], stack[-3])
        del stack[-3:]

    def _store_attribute(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        self._machine.call(setattr, stack.pop(), instruction.argval, stack.pop())

    def _store_cell(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        index = (instruction.arg or 0) + (0 if "MAKE_CELL" in dis.opmap else frame.code.co_nlocals)
        self._machine.call(setattr, frame.localsplus[index], "cell_contents", stack.pop())

    def _unpack_arguments(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> Any:
        position = -2 if (instruction.arg or 0) & 1 else -1
        stack[position] = self._machine.call(tuple, stack[position])
        return NotImplemented

    def _unpack_keywords(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        more = self._machine.call(dict, stack.pop())
        keywords = stack[-(instruction.arg or 1)]
        if repeated := keywords.keys() & more.keys():
            raise TypeError(f"got multiple values for keyword argument {repeated.pop()!r}")
        keywords.update(more)

    def _sliced(
        self, then: Callable[..., None], instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame
    ) -> None:
        stack[-2:] = [slice(*stack[-2:])]
        then(instruction, stack, frame)

    def _update(self, kind: type, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        more = self._machine.call(kind, stack.pop())
        stack[-(instruction.arg or 1)].update(more)

    def _hash_keys(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> Any:
        step = 2 if "MAP" in instruction.opname else 1
        count = (instruction.arg or 0) if instruction.opname.startswith("BUILD") else 1
        for key in stack[len(stack) - step * count :: step]:
            self._machine.guards.hashed(key)
        return NotImplemented

    def _format(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        count = 1 if instruction.opname == "FORMAT_SIMPLE" else 2
        stack[-count:] = [self._machine.call(format, *stack[-count:])]

    def _match_type(self, flag: int, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        stack.append(bool(type(stack[-1]).__flags__ & flag))

    def _match_class(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        found = self._machine.call(polyfills.match_class, *stack[-3:], instruction.arg)
        with_flag = dis.stack_effect(instruction.opcode, instruction.arg) == -1  # Python 3.10
        stack[-3:] = [found, found is not None] if with_flag else [found]

    def _iterate(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> Any:
        self._machine.budget.foresee(stack[-1])
        return NotImplemented

    def _jump(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> Any:
        if instruction.argval < instruction.offset:
            self._machine.budget.iterate()
        return NotImplemented

    def _leave_generator(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> Any:
        passes = instruction.argrepr == "INTRINSIC_STOPITERATION_ERROR" and not isinstance(stack[-1], StopIteration)
        return None if passes else NotImplemented

    def _raise(self, instruction: dis.Instruction, stack: list[Any], frame: InterpreterFrame) -> None:
        raise stack[-1]
