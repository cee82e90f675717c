"""Reports on a model's precision. Nothing here runs, and neither rich nor matplotlib is imported, until one is made."""

from thunder_amp._inspect.checking import check
from thunder_amp._inspect.explanation import explain
from thunder_amp._inspect.overflow import find_overflow

__all__ = ["check", "explain", "find_overflow"]
