"""The weight cache: one low-precision copy of a weight for each change of that weight.

It knows nothing of traces. It hands out detached copies; their gradients are the caller's business.
"""

from thunder_amp._torch.storage import is_out_of_memory

from .cached_casts import CachedCasts
from .casting import Caster
from .control import CacheInfo, cache_info, clear_cache, release_memory, set_cache_limit
from .request import Layout, Lifetime, Pooled, Request

__all__ = [
    "CacheInfo",
    "CachedCasts",
    "Caster",
    "Layout",
    "Lifetime",
    "Pooled",
    "Request",
    "cache_info",
    "clear_cache",
    "is_out_of_memory",
    "release_memory",
    "set_cache_limit",
]
