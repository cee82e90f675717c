"""Capture: run a function once on fake tensors, and get its traces, its guards and the code that ends a call."""

from thunder_amp._capture.checks import Check, GuardStep, guard_lines, in_running_order
from thunder_amp._capture.dependence import Dependence, caused_by, or_zeros
from thunder_amp._capture.failure import Failure
from thunder_amp._capture.graph import FxGraph
from thunder_amp._capture.python.literals import is_literal
from thunder_amp._capture.python.native import LIBRARIES, within
from thunder_amp._capture.python.torch_api import ORIGINAL, traced_as, uncompiled
from thunder_amp._capture.result import Capture, OutputKind
from thunder_amp._capture.script import FunctionStep, HookStep, Link, OpStep
from thunder_amp._capture.session import capture
from thunder_amp._capture.tensors.calls import call_name
from thunder_amp._capture.tensors.checkpoint import RandomState, get_random_state, swap_random_state
from thunder_amp._capture.tensors.fakes import SizeHistory, Symbolic, strides_path
from thunder_amp._capture.tensors.history import autograd_nodes
from thunder_amp._capture.tensors.opaque import OpaqueCall
from thunder_amp._capture.tensors.overrides import autocast_devices, is_overridable, run_overridden
from thunder_amp._capture.tensors.recorder import written_by

__all__ = [
    "LIBRARIES",
    "ORIGINAL",
    "Capture",
    "Check",
    "Dependence",
    "Failure",
    "FunctionStep",
    "FxGraph",
    "GuardStep",
    "HookStep",
    "Link",
    "OpStep",
    "OpaqueCall",
    "OutputKind",
    "RandomState",
    "SizeHistory",
    "Symbolic",
    "autocast_devices",
    "autograd_nodes",
    "call_name",
    "capture",
    "caused_by",
    "get_random_state",
    "guard_lines",
    "in_running_order",
    "is_literal",
    "is_overridable",
    "or_zeros",
    "run_overridden",
    "strides_path",
    "swap_random_state",
    "traced_as",
    "uncompiled",
    "within",
    "written_by",
]
