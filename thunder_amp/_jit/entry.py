"""One compilation of a function, as one generated Python function: the guards, the computation, the epilogue."""

import functools
import linecache
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from thunder_amp._capture import Capture, Check, guard_lines
from thunder_amp._errors import InputsError
from thunder_amp._ir import Number
from thunder_amp._jit.changes import GONE, count_held, describe_change
from thunder_amp._jit.listing import Listing
from thunder_amp._jit.options import Options
from thunder_amp._jit.pipeline import Pipeline
from thunder_amp._jit.program import Program


def _harmless_errors(capture: Capture, pipeline: Pipeline) -> tuple[type[Exception], ...]:
    """Those after which the call can be made again, eagerly, without anything happening twice."""
    operators = (op.target for call in capture.forward.ops for op in call.subsymbols)
    is_custom = any(getattr(getattr(x, "operator", x), "namespace", "aten") not in ("aten", "prims") for x in operators)
    if is_custom or pipeline.writes_inputs:
        return (InputsError,)
    return RuntimeError, IndexError, ValueError, ArithmeticError


def _random_states(generators: Sequence[torch.Generator]) -> list[tuple[torch.Generator, torch.Tensor]]:
    readable = (x for x in generators if x.device.type == "cpu" or not torch.cuda.is_current_stream_capturing())
    return [(generator, generator.get_state()) for generator in readable]


class Entry:
    """`call(fn, args, kwargs, stats)` returns the function's result, or the Check that failed.

    Without `stats` it only checks, and returns None if all is well.
    """

    call: Callable[..., Any]

    def __init__(
        self, capture: Capture, options: Options, modes: tuple[Hashable, ...], grad_enabled: bool, cause: Check | None
    ) -> None:
        self.modes, self.cause = modes, cause
        self._guards, self._constants = capture.guards, capture.constants
        self.weights, self.interpreter_log = capture.weights, capture.interpreter_log
        guards = guard_lines(capture.guards)
        inputs = "".join(f"{code}, " for code in capture.input_code)
        prologue = [*guards, f"return ({inputs})"]
        self.prologue = Listing("Capture of the guards", "prologue(fn, args, kwargs)", prologue, capture.constants)
        self.epilogue = Listing(
            "Capture of the side effects", "epilogue(out, late)", capture.epilogue, capture.constants
        )
        pipeline = Pipeline(capture, options, self.prologue, self.epilogue)
        self.program = program = Program(capture, pipeline, options.background)
        if program.has_backward:
            run: Callable[..., Any] = program.compute_with_grad
            compute = ["late = []", f"out = compute(late, {inputs})"]
        else:
            run = program.compute_without_grad if grad_enabled else program.compute
            compute = [f"out = compute({inputs})[0]"]
        sizes = ", ".join(f"{x.name!r}: {x.name}" for x in capture.forward.args if isinstance(x, Number))
        lines = [
            "def call(fn, args, kwargs, stats):",
            "  try:",
            *(f"    {line}" for line in guards),
            "  except Exception:",
            "    return failed[-1]",
            "  if stats is None: return None",
            "  stats.calls += 1",
            "  stats.last_entry = entry()",
            *([f"  stats.last_sizes = {{{sizes}}}"] if sizes else []),
            *(["  states = random_states()"] if capture.generators else []),
            "  try:",
            *(f"    {line}" for line in compute),
            "  except harmless as error:",
            *(["    for generator, state in states: generator.set_state(state)"] if capture.generators else []),
            "    return Check('the trace raised', error=error.with_traceback(None))",
            *(f"  {line}" for line in capture.epilogue),
        ]
        namespace = {
            **SYMPY_INTERP,
            **capture.constants,
            "failed": [*(step.check for step in capture.guards if step.check), GONE],
            "entry": weakref.ref(self),
            "compute": run,
            "Check": Check,
            "random_states": functools.partial(_random_states, capture.generators),
            "harmless": () if options.fullgraph else _harmless_errors(capture, pipeline),
        }
        filename, source = f"<thunder_amp call {id(self):x}>", "\n".join(lines)
        exec(compile(source, filename, "exec"), namespace)
        self.call = namespace.pop("call")
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        weakref.finalize(self, linecache.cache.pop, filename, None)

    def progress(self, failed: Check) -> int:
        return count_held(self._guards, failed)

    def describe(self, failed: Check, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        variables = {**SYMPY_INTERP, **self._constants, "fn": fn, "args": args, "kwargs": kwargs}
        return describe_change(self._guards, failed, variables)
