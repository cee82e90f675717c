"""What a capture hands to the passes and to the runtime."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._capture.checks import GuardStep
from thunder_amp._capture.script import Script
from thunder_amp._capture.tensors.fakes import SizeHistory
from thunder_amp._ir import Trace


class OutputKind(enum.Enum):
    CONSTANT = enum.auto()  # a tensor that needs no gradient
    DIFFERENTIABLE = enum.auto()
    DIFFERENTIABLE_ALIAS = enum.auto()  # it shares memory with an input or with another output
    LEAF = enum.auto()  # the function called `requires_grad_()` on it
    NUMBER = enum.auto()

    @property
    def has_cotangent(self) -> bool:
        return self in (OutputKind.DIFFERENTIABLE, OutputKind.DIFFERENTIABLE_ALIAS)


@dataclass
class Capture:
    # `computation(*inputs)` returns `(outputs, saved)`.
    forward: Trace
    # `backward(*saved, *cotangents, *late)` returns a gradient or None for each input, and then for each output the
    # gradient that reaches it from the other outputs. A cotangent is the whole gradient of a differentiable output,
    # that part included. `late` are the Python objects, such as hooks, that the epilogue makes for it.
    backward: Trace | None
    # For each result of `backward`, the outputs that lead to it past no other output, with a gradient or with None.
    reached_from: list[frozenset[int]]
    script: Script  # for derivatives of higher order
    output_kinds: list[OutputKind]
    # Inputs that are written into under autograd. The trace works on clones, and returns them to be copied back.
    cloned_inputs: dict[int, int]  # the place of each among the inputs -> among the outputs
    weights: dict[str, str]  # the inputs whose casts may be cached: name in the trace -> path
    untouched: frozenset[str]  # inputs that the guards show not to change by the writes into other inputs
    plain_inputs: bool  # whether the inputs have memory that a compiled kernel can read
    module_classes: dict[str, type]  # by path: the modules that were called, and all that they hold
    outermost_modules: list[str]

    guards: list[GuardStep]
    input_code: list[str]  # for each input of `forward`, over the guards' variables
    # Lines of Python. The epilogue sees the guards' variables and `out`, fills the list `late`, and returns the result.
    epilogue: list[str]
    constants: dict[str, Any]

    # A custom backward reads its surroundings when it runs: the place of their `Readings` in `late`, and the names of
    # the inputs that only the backward uses.
    readings: int | None
    read_late: list[str]

    sizes: SizeHistory
    interpreter_log: list[Any]
    # Those whose state is put back before a call that failed on its values is made again eagerly.
    generators: Sequence[torch.Generator] = ()
