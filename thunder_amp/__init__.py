"""Automatic mixed precision for lightning-thunder."""

from thunder_amp import _patches  # noqa: F401  (first: it is what lets Thunder import)
