"""What torch leaves broken in a forked process."""

import sys


def forget_compile_threads() -> None:
    """Inductor's pool would leave its work to the parent's threads, and a compilation would hang."""
    if (module := sys.modules.get("torch._inductor.async_compile")) is not None:
        module.AsyncCompile.pool.cache_clear()
