"""Counts kernel launches: the stand-in's counters, or the profiler's events on a GPU."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tests.cuda import standin
from tests.cuda.standin import values

_GEMM = re.compile(r"gemm|gemv|nvjet|cublas|xmma|cutlass", re.IGNORECASE)
_ATTENTION = re.compile(r"flash|fmha|sdpa", re.IGNORECASE)


class Launches(NamedTuple):
    gemms: int
    others: int


def count(fn: Callable[[], Any]) -> Launches:
    """What `fn()` launches. Under the stand-in, the tensors that it computes have no values."""
    if standin.is_active():

        def read() -> Launches:
            return Launches(standin.launches("gemm"), standin.launches("aten") + standin.launches("generated"))

        with values.computed(False):
            before = read()
            fn()
            return Launches(*(b - a for a, b in zip(before, read(), strict=True)))

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fn()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [name for name in names if not name.startswith(("Memcpy", "Memset"))]
    gemms = sum(bool(_GEMM.search(name)) and not _ATTENTION.search(name) for name in kernels)
    return Launches(gemms, len(kernels) - gemms)
