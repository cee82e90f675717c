"""Memory for large CPU tensors that is kept from step to step, so that a warm step makes next to no page faults.

A piece of it is used again only when the storage that lay in it has died, so no live tensor is ever overwritten.
"""

from . import pages
from .budget import BUDGET
from .pool import LEAST_BYTES, POOL, Reservation, Use, call_for, empty, empty_like, empty_strided

__all__ = [
    "BUDGET",
    "LEAST_BYTES",
    "POOL",
    "Reservation",
    "Use",
    "empty",
    "empty_like",
    "empty_strided",
    "pages",
    "call_for",
]
