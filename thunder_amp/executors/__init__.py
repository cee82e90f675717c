"""The executors that fuse casts with their neighbours: nvFuser on CUDA, Inductor on the CPU and on CUDA.

Choose among them by name: `thunder_amp.jit(fn, executors=["inductor"])`. `executors=["torch"]` fuses nothing.
"""

from thunder_amp._fusion import choose as _choose
from thunder_amp._fusion import register as _register
from thunder_amp.executors.inductor import Inductor as _Inductor
from thunder_amp.executors.nvfuser import NvFuser as _NvFuser

__all__ = ["available"]

_register(_NvFuser())
_register(_Inductor())


def available(device_type: str) -> dict[str, str | None]:
    """For each executor, in the default order of preference: None if it can serve this device type, else why not."""
    return {**{backend.name: backend.unavailable(device_type) for backend in _choose(None)}, "torch": None}
