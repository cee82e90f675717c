"""Large products with AVX-512. Our kernel reads the factors as they lie, so that no weight needs packing."""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa, native
from thunder_amp._cpu.windows import Windows
from thunder_amp._torch.plain import are_plain

_PROBLEM = struct.Struct("42qd2q")  # large_batch.cpp's
_PANEL = 64  # likewise
LEAST_ROWS = 24 if isa.WIDENS else 65
_LEAST_COLUMNS, _LEAST_WORK = 32, 1 << 22
# Each thread lays out the right factor for its own rows, which pays if it has so many results.
_LEAST_SHARE = 48 * _PANEL

_library = native.Library("large_batch", isa.FLAGS, is_wanted=lambda: isa.HAS_OWN_KERNELS)
needs_library = _library.needed_by


class Finish(NamedTuple):
    """What follows a product: a batch norm by its running statistics, then perhaps a sum, then perhaps a ReLU."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    epsilon: float
    residual: Tensor | None
    rectifies: bool

    def apply(self, out: Tensor) -> Tensor:
        normed = torch.batch_norm(out, *self[:4], False, 0.0, self.epsilon, False)
        out = out.copy_(normed) if self.residual is None else torch.add(normed, self.residual, out=out)
        return out.relu_() if self.rectifies else out


_NO_FINISH = (None, None, None, None, 0.0, None, False)
_NO_WINDOWS = (0,) * 13


def suits(rows: int, inner: int, columns: int, dtype: torch.dtype) -> bool:
    is_large = rows >= LEAST_ROWS and columns >= _LEAST_COLUMNS and rows * inner * columns >= _LEAST_WORK
    is_shared_well = rows * columns >= _LEAST_SHARE * torch.get_num_threads()
    return is_large and is_shared_well and dtype is torch.bfloat16 and isa.HAS_OWN_KERNELS


def would_copy_windows(a: Tensor | Windows, b: Tensor | Windows, dtype: torch.dtype) -> bool:
    """Whether a product of these sizes is left to torch, for which windows must be written out."""
    has_windows = isinstance(a, Windows) or isinstance(b, Windows)
    return has_windows and not suits(a.shape[0], a.shape[1], b.shape[1], dtype)


def _as_matrix(factor: Tensor | Windows) -> Tensor:
    return factor.copied() if isinstance(factor, Windows) else factor


def _described(factor: Tensor | Windows) -> tuple[Any, ...] | None:
    """As a `Matrix` of the kernel's, if it can be one."""
    if isinstance(factor, Windows):
        images = factor.images
        return (images, 0, 1, images.shape[3], *factor.y, *factor.x) if images.is_contiguous() else None
    return (factor, *factor.stride(), *_NO_WINDOWS) if 1 in factor.stride() else None


def multiply_into(
    out: Tensor, a: Tensor | Windows, b: Tensor | Windows, bias: Tensor | None = None, finish: Finish | None = None
) -> Tensor:
    """`a @ b + bias` into a contiguous matrix, for any shapes and on any CPU."""
    (rows, inner), columns = a.shape, b.shape[1]
    rest = bias, out, *(finish or _NO_FINISH)
    dense = [x for x in rest if isinstance(x, Tensor)]
    if suits(rows, inner, columns, out.dtype) and (left := _described(a)) and (right := _described(b)):
        if all(map(Tensor.is_contiguous, dense)) and are_plain((left[0], right[0], *dense)) and (library := _library()):
            numbers = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in (*left, *right, *rest)]
            library.product(_PROBLEM.pack(rows, inner, columns, torch.get_num_threads(), *numbers))
            return out
    a, b = _as_matrix(a), _as_matrix(b)
    out = torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    return finish.apply(out) if finish else out


@needs_library
def large_addmm(bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return multiply_into(_buffers.empty((a.shape[0], b.shape[1]), a.dtype), a, b, bias)


@needs_library
def large_mm(a: Tensor, b: Tensor) -> Tensor:
    return large_addmm(None, a, b)
