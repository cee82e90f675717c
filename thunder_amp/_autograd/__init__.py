"""Joins a compiled forward to torch's autograd: its backward as a graph of nodes, and higher derivatives."""

from thunder_amp._autograd.backward import CompiledBackward

__all__ = ["CompiledBackward"]
