"""A stand-in for the CUDA runtime, under which the real torch, nvFuser and Triton run with no GPU.

    python -m tests.cuda.standin [--skip-nvrtc | --compile-triton] PYTHON_ARGUMENTS...

runtime.c counts launches and runs none. values.py, fusions.py and triton_kernels.py supply the values that the
launches would have written. docs/cuda.md says what that proves and what it does not.
"""

import ctypes
import os

LIBRARY_VARIABLE = "THUNDER_AMP_STANDIN"
TRITON_VARIABLE = "THUNDER_AMP_STANDIN_COMPILES_TRITON"


def is_active() -> bool:
    return LIBRARY_VARIABLE in os.environ


def launches(kind: str) -> int:
    """How many "aten", "generated" or "gemm" kernels this process has launched."""
    return ctypes.c_long.in_dll(ctypes.CDLL(os.environ[LIBRARY_VARIABLE]), f"standin_{kind}_launches").value
