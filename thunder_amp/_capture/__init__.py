"""Capture: run a function once on fake tensors, and get its traces, its guards and the code that ends a call."""

from thunder_amp._capture.failure import Failure
from thunder_amp._capture.graph import Graph
from thunder_amp._capture.python.guards import Check, GuardStep
from thunder_amp._capture.python.torch_api import ORIGINAL, traced_as, uncompiled
from thunder_amp._capture.result import Capture, OutputKind
from thunder_amp._capture.session import capture
from thunder_amp._capture.tensors.fakes import SizeHistory

__all__ = [
    "ORIGINAL",
    "Capture",
    "Check",
    "Failure",
    "Graph",
    "GuardStep",
    "OutputKind",
    "SizeHistory",
    "capture",
    "traced_as",
    "uncompiled",
]
