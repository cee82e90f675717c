"""With channels last, a convolution and its gradients are matrix products, which can write into kept buffers."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa, native
from thunder_amp._cpu.large_batch import Bounds, Finish, Product, as_kernel, needs_library, suits
from thunder_amp._cpu.windows import Windows
from thunder_amp._torch.onednn import Geometry
from thunder_amp._torch.plain import are_plain

aten = torch.ops.aten

_COPY = struct.Struct("8q")  # filters.cpp's
_library = native.Library("filters", isa.FLAGS, is_wanted=lambda: isa.HAS_OWN_KERNELS)


def _pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _matrix(filters: Tensor) -> Tensor:
    """With a row for each column of the windows. It is a view if their taps lie further apart than their channels."""
    return filters.permute(0, 2, 3, 1).flatten(1).t()


def _new_image(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    return _buffers.empty_strided(shape, strides, dtype)


def _by_taps(weight: Tensor, mirrored: bool) -> Tensor:
    """A copy of the filters whose channels lie side by side. Mirrored, it leads from the result back to the image."""
    outputs, inputs, height, width = weight.shape
    is_usual = weight.dtype is torch.bfloat16 and weight.is_contiguous() and are_plain((weight,))
    if not (is_usual and (library := _library())):
        return weight.flip(2, 3).transpose(0, 1) if mirrored else weight
    copy = _buffers.empty((weight.numel(),), weight.dtype, _buffers.Use.WORK)
    taps, area = height * width, outputs * inputs
    if mirrored:  # the taps lie outermost, and are written from the last to the first
        start, output_stride, tap_stride = copy[-area:], inputs, -area
    else:
        start, output_stride, tap_stride = copy, taps * inputs, inputs
    sizes = outputs, inputs, taps, torch.get_num_threads()
    library.copy(_COPY.pack(*sizes, weight.data_ptr(), start.data_ptr(), output_stride, tap_stride))
    if mirrored:
        return copy.view(height, width, outputs, inputs).permute(3, 2, 0, 1)
    return copy.view(outputs, height, width, inputs).permute(0, 3, 1, 2)


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, finish: Finish | None = None
) -> tuple[Tensor, Product]:
    padding, stride, dilation, _ = geometry
    windows = Windows.of(x, weight.shape[2:], padding, stride, dilation)
    out = _new_image((len(x), len(weight), windows.y.positions, windows.x.positions), weight.dtype)
    return out, Product(_pixels(out), windows.as_factor(), _matrix(weight), bias, finish)


_convolve = as_kernel(3)(_convolution)


@needs_library
@_library.needed_by
def convolution_as_product(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    is_by_taps = weight.is_contiguous(memory_format=torch.channels_last)
    return _convolve(x, weight if is_by_taps else _by_taps(weight, mirrored=False), bias, geometry)


@as_kernel(8)
def convolution_and_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    residual: Tensor | None,
    geometry: Geometry,
    epsilon: float,
    bounds: Bounds,
) -> tuple[Tensor, Product]:
    residual = None if residual is None else _pixels(residual)
    return _convolution(x, weight, bias, geometry, Finish(scale, shift, mean, variance, residual, epsilon, bounds))


def _torchs_gradient(index: int, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """That of the image if `index` is 0, and that of the filters if it is 1."""
    padding, stride, dilation, _ = geometry
    settings = None, stride, padding, dilation, False, (0, 0), 1, (index == 0, index == 1, False)
    gradient: Tensor = aten.convolution_backward.default(grad, x, weight, *settings)[index]
    return gradient.contiguous(memory_format=torch.channels_last)


def _is_pixelwise(taps: Sequence[int], geometry: Geometry) -> bool:
    """Whether the windows are the pixels themselves. Then torch's product can stand in for ours without a copy."""
    padding, stride, _, _ = geometry
    return tuple(taps) == tuple(stride) == (1, 1) and tuple(padding) == (0, 0)


@needs_library
@_library.needed_by
def image_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Of `x`, only the shape counts."""
    padding, stride, dilation, _ = geometry
    outputs, inputs, *taps = weight.shape
    if _is_pixelwise(taps, geometry):
        return _convolve(grad, weight.transpose(0, 1), None, geometry)
    # With a stride, most of the product would be with zeros.
    if stride != (1, 1) or not suits(x.numel() // inputs, outputs * math.prod(taps), inputs, grad.dtype):
        return _torchs_gradient(0, grad, x, weight, geometry)
    margins = tuple(gap * (count - 1) - pad for gap, count, pad in zip(dilation, taps, padding, strict=True))
    return _convolve(grad, _by_taps(weight, mirrored=True), None, (margins, stride, dilation, 1))


@as_kernel(2)
def _multiply_windows(
    grad: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry, dtype: torch.dtype
) -> tuple[Tensor, Product]:
    padding, stride, dilation, _ = geometry
    out, windows = _new_image(shape, dtype), Windows.of(x, shape[2:], padding, stride, dilation)
    return out, Product(_matrix(out).t(), _pixels(grad).t(), windows.as_factor())


@needs_library
def filter_gradient(grad: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry, dtype: torch.dtype) -> Tensor:
    """Channels-last, as the convolution's own is. It is rounded to the images' dtype, and stored as `dtype`."""
    outputs, columns = shape[0], math.prod(shape[1:])
    if _is_pixelwise(shape[2:], geometry) or suits(outputs, grad.numel() // outputs, columns, grad.dtype):
        return _multiply_windows(grad, x, tuple(shape), geometry, dtype)
    out = _new_image(shape, dtype)
    return out.copy_(_torchs_gradient(1, grad, x, torch.empty_like(out, dtype=grad.dtype), geometry))
