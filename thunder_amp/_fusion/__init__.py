"""Gathers ops into regions and runs them, with whichever backends are registered."""

from thunder_amp._fusion.backend import Backend, Kernel, portable
from thunder_amp._fusion.builds import (
    Build,
    after_compiling,
    are_more_coming,
    compile_together,
    in_thread,
    is_forbidden,
)
from thunder_amp._fusion.flattening import flatten_rows
from thunder_amp._fusion.fusible import FUSIBLE, PRODUCTS
from thunder_amp._fusion.fusing import fuse
from thunder_amp._fusion.partition import kernel_order
from thunder_amp._fusion.registry import choose, is_known, is_ours_alone, register, thunder_executor
from thunder_amp._fusion.selection import Selector
from thunder_amp._fusion.store import Slot, is_store_empty, own_code
from thunder_amp._fusion.views import Views, merge_views
from thunder_amp._fusion.worker import in_worker

__all__ = [
    "FUSIBLE",
    "PRODUCTS",
    "Backend",
    "Build",
    "Kernel",
    "Selector",
    "Slot",
    "Views",
    "after_compiling",
    "are_more_coming",
    "choose",
    "compile_together",
    "flatten_rows",
    "fuse",
    "in_thread",
    "in_worker",
    "is_forbidden",
    "is_known",
    "is_ours_alone",
    "is_store_empty",
    "kernel_order",
    "merge_views",
    "own_code",
    "portable",
    "register",
    "thunder_executor",
]
