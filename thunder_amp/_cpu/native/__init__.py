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


_ROUNDINGS = {
    "at::vec::convert<at::BFloat16>(": "round_one_vector(",
    "at::vec::convert<at::BFloat16,1,float,2>(": "round_two_vectors(",
}


def _text(file: str) -> str:
    return (resources.files(__package__) / file).read_text()


def with_quick_rounding(source: str) -> str:
    """A generated kernel's source, with its roundings to bfloat16 made by rounding.h."""
    head, start, body = source.partition('extern "C"')
    quick = body
    for torchs, ours in _ROUNDINGS.items():
        quick = quick.replace(torchs, ours)
    return source if quick == body else f"{head}{_text('rounding.h')}{start}{quick}"


@functools.cache
def library(name: str, *flags: str) -> ctypes.CDLL | None:
    """The library that `name`.cpp makes. None, with one warning, if it cannot be built."""
    # The disk cache goes by the text, so the header must be a part of it.
    source = _text(f"{name}.cpp").replace('#include "products.h"', _text("products.h"))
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
