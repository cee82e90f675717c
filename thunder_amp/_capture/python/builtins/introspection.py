"""What looks at the running frame, which is an interpreted one."""

import inspect
import sys
import types
from typing import Any, NoReturn

from thunder.core import interpreter

from thunder_amp._capture.python.frames import Frame
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._errors import unguardable


class _FrameView:
    """Where an interpreted frame is. What else a real one has would show the interpreter, or the first caller."""

    def __init__(self, stack: list[Frame]) -> None:
        *self._callers, frame = stack
        self.f_code, self.f_globals = frame.code, frame.globals
        self.f_lineno = frame.line

    @property
    def f_back(self) -> "_FrameView":
        if not self._callers or self.f_code.co_name == "forward":  # the frames of a module's call are left out
            raise unguardable("the frame of its caller")
        return _FrameView(self._callers)

    @property
    def f_locals(self) -> NoReturn:
        raise unguardable("the variables of a frame")


class Introspection:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._attributes = machine, machine.attributes

    def table(self) -> dict[Any, Lookaside]:
        return {
            super: self._super,
            globals: lambda: self._machine.frames.stack[-1].globals,
            locals: self._locals,
            dir: self._dir,
            eval: self._eval,
            sys.exc_info: self._exc_info,
            sys._getframe: self._frame,
            inspect.currentframe: self._frame,
        }

    def _frame(self, depth: int = 0) -> "_FrameView":
        view = _FrameView(list(self._machine.frames.stack))
        for _ in range(depth):
            view = view.f_back
        return view

    def _variables(self) -> dict[str, Any]:
        frame = self._machine.frames.stack[-1]
        cells = {*frame.code.co_cellvars, *frame.code.co_freevars}
        variables = {}
        for index, value in enumerate(frame.localsplus):
            name = frame.get_localsplus_name(index)
            if name in cells and type(value) is types.CellType:
                value = value.cell_contents if value != types.CellType() else interpreter.Py_NULL()
            if value is not interpreter.Py_NULL():
                variables[name] = value
        return variables

    def _locals(self) -> dict[str, Any]:
        frame = self._machine.frames.stack[-1]
        for cell in frame.localsplus[len(frame.localsplus) - len(frame.code.co_freevars) :]:
            if cell != types.CellType():
                self._attributes.get(cell, "cell_contents")
        return self._variables()

    def _super(self, *args: Any) -> Any:
        if args:
            return super(*args)
        variables = self._variables()
        return super(variables["__class__"], variables[self._machine.frames.stack[-1].code.co_varnames[0]])

    def _dir(self, *args: Any) -> list[str]:
        if not args:
            return sorted(self._variables())
        if isinstance(args[0], type):
            return list(self._machine.questions.ask(dir, args, {}))
        self._machine.reveal(self._attributes.namespace(args[0]))
        return dir(args[0])

    def _eval(self, text: Any, *namespaces: Any) -> Any:
        """An expression is the body of a function of the local variables."""
        if namespaces or type(text) is not str:
            return self._machine.natively(eval, (text, *namespaces), {})
        variables = {name: value for name, value in self._locals().items() if name.isidentifier()}
        function = eval(f"lambda {', '.join(variables)}: ({text}\n)", self._machine.frames.stack[-1].globals)
        return self._machine.interpret(function, (), variables)

    def _exc_info(self) -> tuple[Any, Any, Any]:
        error = self._machine.frames.runtime.exception_stack[-1]
        return (None, None, None) if error is None else (type(error), error, error.__traceback__)
