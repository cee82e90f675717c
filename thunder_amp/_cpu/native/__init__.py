"""Our few kernels in C++. Each is built when it is first needed, with Inductor's compiler, flags and disk cache."""

import ctypes
import functools
import warnings
from importlib import resources

import torch

from thunder_amp import _buffers
from thunder_amp._compiling import compiling
from thunder_amp._torch.inductor import build_library

AVX512_BF16 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16", "-mfma", "-fno-strict-aliasing")


@functools.cache
def library(name: str, *flags: str) -> ctypes.CDLL | None:
    """The library that `name`.cpp makes. None, with one warning, if it cannot be built."""
    folder = resources.files(__package__)
    # The disk cache goes by the text, so the header must be a part of it.
    source = (folder / f"{name}.cpp").read_text().replace('#include "products.h"', (folder / "products.h").read_text())
    try:
        with compiling(f"compiling the {name} kernel"):
            return build_library(source, flags)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
        warnings.warn(f"thunder_amp could not compile its {name} kernel, so torch's runs. {cause}", stacklevel=2)
        return None


def scratch(nbytes: int) -> torch.Tensor:
    """Working memory for one call of a kernel."""
    return _buffers.empty((nbytes,), torch.uint8, _buffers.Use.WORK)
