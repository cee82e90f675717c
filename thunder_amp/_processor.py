"""What the system says of the CPU."""

import contextlib
import functools
import itertools
import platform
import sys


@functools.cache
def describe_processor() -> str:
    """It names the maker, and on Linux the instructions too."""
    if sys.platform != "linux":
        return platform.processor()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        first_core = itertools.takewhile(str.strip, lines)
        return "".join(line for line in first_core if line.lower().startswith(("vendor_id", "flags", "features")))
    return ""
