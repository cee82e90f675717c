"""Automatic mixed precision for lightning-thunder: eager's casts, fused, with a weight cache that is never stale."""

from thunder_amp import _patches  # noqa: F401  (first: it is what lets Thunder import)

# isort: split
from thunder_amp import executors
from thunder_amp._cache import cache_info, clear_cache, set_cache_limit
from thunder_amp._dynamo import last_graphs
from thunder_amp._errors import CompilationLimitWarning, FallbackWarning, UnguardedValueWarning, UnsupportedError
from thunder_amp._inspect import check, explain, find_overflow
from thunder_amp._install import install, uninstall
from thunder_amp._jit import jit
from thunder_amp._policy import Policy
from thunder_amp._transforms import AutocastTransform

__all__ = [
    "AutocastTransform",
    "CompilationLimitWarning",
    "FallbackWarning",
    "Policy",
    "UnguardedValueWarning",
    "UnsupportedError",
    "cache_info",
    "check",
    "clear_cache",
    "executors",
    "explain",
    "find_overflow",
    "install",
    "jit",
    "last_graphs",
    "set_cache_limit",
    "uninstall",
]
