"""Memory for large CPU tensors that is kept from step to step, so that a warm step makes next to no page faults.

A piece of it is used again only when the storage that lay in it has died, so no live tensor is ever overwritten.
"""

from .budget import BUDGET
from .pages import discard_pages, in_huge_pages
from .pool import LEAST_BYTES, POOL, Reservation, Use, call_for, empty, empty_like, empty_strided
from .spares import copy_on_write

__all__ = [
    "BUDGET",
    "LEAST_BYTES",
    "POOL",
    "Reservation",
    "Use",
    "empty",
    "empty_like",
    "empty_strided",
    "discard_pages",
    "in_huge_pages",
    "call_for",
    "copy_on_write",
]
