"""The compiled function: its options, its cache of traces, and what runs on each call."""

from thunder_amp._jit.api import jit
from thunder_amp._jit.compiler import Compiler, running_eagerly
from thunder_amp._jit.function import compiler_of
from thunder_amp._jit.module import compile_in_place, forward_of, is_compiled_in_place, is_wrapped, outermost
from thunder_amp._jit.options import DEFAULT_TRANSFORM, OUR_OPTIONS, Options, checked, is_option
from thunder_amp._jit.stats import Stats
from thunder_amp._jit.twin import CompiledModule, original_of

__all__ = [
    "DEFAULT_TRANSFORM",
    "OUR_OPTIONS",
    "CompiledModule",
    "Compiler",
    "Options",
    "Stats",
    "checked",
    "compile_in_place",
    "compiler_of",
    "forward_of",
    "is_compiled_in_place",
    "is_option",
    "is_wrapped",
    "jit",
    "original_of",
    "outermost",
    "running_eagerly",
]
