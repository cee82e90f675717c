"""Linear layers on a batch of few rows, with AVX-512.

In decoding, a library's call takes as long as its product. In training, so do the casts of a weight and of its
gradient, and each product takes its cast along.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa, large_batch, native
from thunder_amp._ir import Value
from thunder_amp._torch import onednn
from thunder_amp._torch.modes import in_dual_level
from thunder_amp._torch.plain import are_plain, likeness_test

_MOST_ROWS = 64  # as in small_batch.cpp
_LINEAR = struct.Struct("9q")  # its `Linear`
_LEAST_ELEMENTS = 1 << 16


def _declare(library: ctypes.CDLL) -> bool:
    library.weight_gradient.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 4
    return True


_library = native.Library("small_batch", isa.FLAGS, _declare, lambda: isa.HAS_OWN_KERNELS)
needs_library = _library.needed_by


def _usable(*matrices: Tensor) -> ctypes.CDLL | None:
    """The first matrix has a row for each of the batch."""
    suit = 0 < matrices[0].shape[0] <= _MOST_ROWS and matrices[0].dtype is torch.bfloat16
    suit = suit and all(map(Tensor.is_contiguous, matrices)) and are_plain(matrices)
    return _library() if suit else None


def _usable_for_linear(x: Tensor, *others: Tensor) -> ctypes.CDLL | None:
    """The kernel reads each row's inputs in pairs."""
    return None if x.shape[1] % 2 else _usable(x, *others)


def _linear(x: Tensor, weight: Tensor | None, copy: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """By our kernel, if it suits."""
    given = [tensor for tensor in (x, weight, copy, bias) if tensor is not None]
    if (library := _usable_for_linear(*given)) is None:
        return None
    (rows, inputs), outputs = x.shape, given[1].shape[0]
    out = x.new_empty(rows, outputs)
    library.linear(
        _LINEAR.pack(rows, inputs, outputs, torch.get_num_threads(), *map(native.address, (x, weight, copy, bias, out)))
    )
    return out


def _is_large(x: Tensor, copy: Tensor) -> bool:
    rows, inputs = x.shape
    return rows >= large_batch.LEAST_ROWS and large_batch.suits(rows, inputs, copy.shape[0], x.dtype)


@needs_library
@large_batch.needs_library
def linear(x: Tensor, copy: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ copy.T + bias`, for any number of rows and on any CPU."""
    out = None if _is_large(x, copy) else _linear(x, None, copy, bias)
    return large_batch.large_mm(x, copy.t(), bias) if out is None else out


class _LastLinear(NamedTuple):
    is_alike: Callable[..., bool]
    kernel: Any
    rows: int
    inputs: int
    outputs: int


class CachedLinear:
    """One line's product with a copy from the cache: a plain one when it is new, a rearranged one once it is reused.

    Each product flushes the CPU's caches, which makes the Python between two of them several times slower. So a call
    like the last one goes straight to the kernel.
    """

    libraries = linear.libraries  # type: ignore[attr-defined]

    def __init__(self, transposed: bool) -> None:
        self._transposed = transposed
        self._last: _LastLinear | None = None

    def __call__(self, x: Tensor, copy: Tensor, *bias: Tensor) -> Tensor:
        if copy.is_mkldnn:
            return onednn.linear(x, copy, bias[0] if bias else None)
        if (last := self._last) is None or not last.is_alike(x, copy, *bias) or in_dual_level():
            return self._first_of_its_kind(x, copy, bias)
        _, kernel, rows, inputs, outputs = last
        out = x.new_empty(rows, outputs)
        addresses = x.data_ptr(), 0, copy.data_ptr(), bias[0].data_ptr() if bias else 0, out.data_ptr()
        kernel(_LINEAR.pack(rows, inputs, outputs, torch.get_num_threads(), *addresses))
        return out

    def _first_of_its_kind(self, x: Tensor, copy: Tensor, bias: tuple[Tensor, ...]) -> Tensor:
        by_output = copy if self._transposed else copy.t()
        library = None if _is_large(x, by_output) else _usable_for_linear(x, by_output, *bias)
        if library is not None:
            sizes = x.shape[0], x.shape[1], len(by_output)
            self._last = _LastLinear(likeness_test((x, copy, *bias)), library.linear, *sizes)
        return linear(x, by_output, bias[0] if bias else None)


@needs_library
@large_batch.needs_library
def casting_linear(x: Tensor, weight: Tensor, bias: Tensor | None, keeps_copy: bool) -> tuple[Tensor, Tensor | None]:
    """The product and the weight's copy. `weight` is that copy, or the weight itself if the cache does not keep it."""
    if weight.dtype is x.dtype:
        return linear(x, weight, bias), weight
    new_copy = functools.partial(_buffers.empty, weight.shape, x.dtype, _buffers.Use.WORK)
    copy = new_copy() if keeps_copy else None
    if (out := _linear(x, weight, copy, bias)) is None:
        copy = (new_copy() if copy is None else copy).copy_(weight)
        out = linear(x, copy, bias)
    return out, copy


@needs_library
def widened_weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`(grad.T @ x).float()`."""
    (rows, outputs), inputs, threads = grad.shape, x.shape[1], torch.get_num_threads()
    out = _buffers.empty((outputs, inputs), torch.float32)
    if (library := _usable(grad, x)) is None:
        return out.copy_(grad.t() @ x)
    library.weight_gradient(*map(Tensor.data_ptr, (grad, x, out)), rows, inputs, outputs, threads)
    return out


def suits(batch: Value, weight: Value) -> bool:
    meta = batch.meta
    is_small = meta.example_shape[0] <= _MOST_ROWS and weight.meta.numel >= _LEAST_ELEMENTS
    is_plain = meta.device.type == "cpu" and meta.dtype is torch.bfloat16 and meta.contiguous and weight.meta.contiguous
    return is_small and is_plain and isa.HAS_OWN_KERNELS
