"""Large products with AVX-512. Our kernel reads the factors as they lie, so that no weight needs packing."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa, native
from thunder_amp._cpu.windows import Windows
from thunder_amp._torch.modes import in_dual_level
from thunder_amp._torch.plain import are_plain, likeness_test

# large_batch.cpp's `Problem`, with gaps for the addresses; and those, of the result and of `Product.operands`.
_PROBLEM, _ADDRESSES = struct.Struct("4q 8x15q 8x15q 16xq 40xd2f"), struct.Struct("9q")
_OPERANDS = 8
_PANEL = 64  # as there
LEAST_ROWS = 24 if isa.WIDENS else 65
_LEAST_COLUMNS, _LEAST_WORK = 32, 1 << 22
# Each thread lays out the right factor for its own rows, which pays if it has so many results.
_LEAST_SHARE = 48 * _PANEL
# Threads share a sum that is so long for each, and so many times as long as its result is wide.
_LONG_SUM, _NARROW = 512, 8
_MOST_REMEMBERED = 1024

Bounds = tuple[float, float]
UNBOUNDED = -math.inf, math.inf

_library = native.Library("large_batch", isa.FLAGS, is_wanted=lambda: isa.HAS_OWN_KERNELS)
needs_library = _library.needed_by


def suits(rows: int, inner: int, columns: int, dtype: torch.dtype) -> bool:
    if dtype is not torch.bfloat16 or not isa.HAS_OWN_KERNELS:
        return False
    if columns < _LEAST_COLUMNS or rows * inner * columns < _LEAST_WORK:
        return False
    threads = torch.get_num_threads()
    if rows >= LEAST_ROWS and rows * columns >= _LEAST_SHARE * threads:
        return True
    return rows >= _LEAST_COLUMNS and inner >= max(_LONG_SUM * threads, _NARROW * rows, _NARROW * columns)


class Finish(NamedTuple):
    """What follows a product: a batch norm by its running statistics, then perhaps a sum, then a clamp."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    residual: Tensor | None
    epsilon: float
    bounds: Bounds

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.weight, self.bias, self.mean, self.variance, self.residual]

    def apply(self, out: Tensor) -> None:
        normed = torch.batch_norm(
            out, self.weight, self.bias, self.mean, self.variance, False, 0.0, self.epsilon, False
        )
        out = out.copy_(normed) if self.residual is None else torch.add(normed, self.residual, out=out)
        if self.bounds != UNBOUNDED:
            out.clamp_(*self.bounds)


class Product(NamedTuple):
    """`finish(a @ b + bias)`, into a contiguous matrix. A float32 `out` gets the rounded result all the same."""

    out: Tensor
    a: Tensor | Windows
    b: Tensor | Windows
    bias: Tensor | None = None
    finish: Finish | None = None

    @property
    def operands(self) -> list[Tensor | None]:
        factors = [x.images if isinstance(x, Windows) else x for x in (self.a, self.b)]
        return [*factors, self.bias, *(self.finish.tensors if self.finish else [None] * 5)]

    def run(self) -> bytes | None:
        """For any shapes and on any CPU. Returns the problem that our kernel got, if that ran."""
        if (problem := self._problem()) is not None and (library := _library()):
            library.product(problem, _ADDRESSES.pack(*map(native.address, (self.out, *self.operands))))
            return problem
        a, b = (x.copied() if isinstance(x, Windows) else x for x in (self.a, self.b))
        out = self.out if self.out.dtype is a.dtype else _buffers.empty(self.out.shape, a.dtype, _buffers.Use.WORK)
        out = torch.mm(a, b, out=out) if self.bias is None else torch.addmm(self.bias, a, b, out=out)
        if self.finish:
            self.finish.apply(out)
        if out is not self.out:
            self.out.copy_(out)
        return None

    def _problem(self) -> bytes | None:
        (rows, inner), columns = self.a.shape, self.b.shape[1]
        a, b, *others = (x for x in (*self.operands, self.out) if x is not None)
        left, right = _described(self.a), _described(self.b)
        if not (left and right and suits(rows, inner, columns, a.dtype)):
            return None
        if not (all(map(Tensor.is_contiguous, others)) and are_plain((a, b, *others))):
            return None
        sizes = rows, inner, columns, torch.get_num_threads()
        settings = (self.finish.epsilon, *self.finish.bounds) if self.finish else (0.0, *UNBOUNDED)
        return _PROBLEM.pack(*sizes, *left, *right, self.out.dtype is torch.float32, *settings)


def _described(factor: Tensor | Windows) -> tuple[int, ...] | None:
    """As a `Matrix` of the kernel's, if it can be one."""
    if isinstance(factor, Windows):
        return (0, 1, factor.images.shape[3], *factor.y, *factor.x) if factor.images.is_contiguous() else None
    return (*factor.stride(), *[0] * 13) if 1 in factor.stride() else None


class _PreparedProduct(NamedTuple):
    is_alike: Callable[..., bool]
    problem: bytes
    layout: tuple[Any, ...]  # of the result


Arrangement = Callable[..., tuple[Tensor, Product]]


def as_kernel(count: int) -> Callable[[Arrangement], Callable[..., Tensor]]:
    """Decorates a function that gives a new tensor and the product that fills it. The kernel returns that tensor.

    The first `count` arguments are tensors or None, in the order of `Product.operands`; the others are hashable. Each
    product flushes the CPU's caches, which makes the Python between two of them ten times slower. So a call like an
    earlier one skips the function, provided that the operands were views of its arguments.
    """
    absent = [0] * (_OPERANDS - count)

    def decorate(arrange: Arrangement) -> Callable[..., Tensor]:
        calls: dict[tuple[Any, ...], _PreparedProduct] = {}

        @needs_library
        @functools.wraps(arrange)
        def kernel(*args: Any) -> Tensor:
            a, b, tensors = args[0], args[1], [x for x in args[:count] if x is not None]
            key = a.shape, a.stride(), b.shape, b.stride(), len(tensors), torch.get_num_threads(), args[count:]
            call = calls.get(key)
            if call is not None and call.is_alike(*tensors) and not in_dual_level() and (library := _library()):
                result = _buffers.empty_strided(*call.layout)
                addresses = [0 if x is None else x.data_ptr() for x in args[:count]]
                library.product(call.problem, _ADDRESSES.pack(result.data_ptr(), *addresses, *absent))
                return result
            result, product = arrange(*args)
            if (problem := product.run()) is not None:
                given = [*map(native.address, args[:count]), *absent]
                if given == [native.address(x) for x in product.operands]:  # none was copied
                    if len(calls) >= _MOST_REMEMBERED:
                        calls.clear()
                    layout = result.shape, result.stride(), result.dtype
                    calls[key] = _PreparedProduct(likeness_test(tensors), problem, layout)
            return result

        return kernel

    return decorate


def _into_new(dtype: torch.dtype, a: Tensor, b: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Product]:
    out = _buffers.empty((a.shape[0], b.shape[1]), dtype)
    return out, Product(out, a, b, bias)


@as_kernel(3)
def large_mm(a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[Tensor, Product]:
    return _into_new(a.dtype, a, b, bias)


@as_kernel(2)
def large_mm_to_float32(a: Tensor, b: Tensor) -> tuple[Tensor, Product]:
    """`(a @ b).float()`."""
    return _into_new(torch.float32, a, b)
