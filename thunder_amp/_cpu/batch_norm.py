"""Batch norm in training, for channels-last images.

A kernel of ours takes the batch's statistics. What is left is pointwise, so it fuses with the sum and the activation
that follow, and the backward can work their result out again instead of having it saved.
"""

import ctypes
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import native
from thunder_amp._cpu.convolution import is_channels_last
from thunder_amp._ir import Builder, Op, Trace, Value, replaced
from thunder_amp._torch.plain import are_plain
from thunder_amp._transforms import Context

aten = torch.ops.aten

_STATISTICS, _BACKWARD = struct.Struct("12q2d"), struct.Struct("11q")  # batch_norm.cpp's
LEAST_ELEMENTS = 1 << 14

_library = native.Library("batch_norm", ["-ftree-loop-vectorize"])


def _usable(images: Sequence[Tensor], vectors: Sequence[Tensor]) -> ctypes.CDLL | None:
    is_dense = all(x.is_contiguous(memory_format=torch.channels_last) and x.numel() for x in images)
    are_whole = all(x.shape == images[0].shape[1:2] and x.is_contiguous() for x in vectors)
    return _library() if is_dense and are_whole and are_plain((*images, *vectors)) else None


def _shape(image: Tensor) -> tuple[int, int, int]:
    return image.numel() // image.shape[1], image.shape[1], torch.get_num_threads()


def _vectors(count: int, image: Tensor, *more_sizes: int) -> list[Tensor]:
    return [_buffers.empty((image.shape[1], *more_sizes), torch.float32) for _ in range(count)]


@_library.needed_by
def batch_statistics(
    x: Tensor, weight: Tensor, bias: Tensor, running: Sequence[Tensor], momentum: float, epsilon: float
) -> Sequence[Tensor]:
    """Each channel's mean and inverse deviation, and the factor and the summand that normalize it.

    It also updates `running`, which is a mean and a variance, or empty.
    """
    running_mean, running_variance = running or (None, None)
    if (library := _usable([x], [weight, bias, *running])) is None:
        mean, variance = torch.batch_norm_update_stats(x.float(), running_mean, running_variance, momentum)
        inverse_deviation = (variance + epsilon).rsqrt()
        factor = inverse_deviation * weight
        return mean, inverse_deviation, factor.view(-1, 1, 1), (bias - mean * factor).view(-1, 1, 1)
    results = _vectors(2, x) + _vectors(2, x, 1, 1)
    addresses = map(native.address, (x, weight, bias, running_mean, running_variance, *results))
    library.statistics(_STATISTICS.pack(*_shape(x), *addresses, momentum, epsilon))
    return results


@_library.needed_by
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_deviation: Tensor, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    vectors = weight, mean, inverse_deviation
    if (library := _usable([grad, x], vectors)) is None:
        torchs: Sequence[Tensor | None] = aten.native_batch_norm_backward.default(
            grad, x, weight, None, None, mean, inverse_deviation, True, 0.0, wanted
        )
        return torchs
    x_grad = _buffers.empty_strided(x.shape, x.stride(), x.dtype) if wanted[0] else None
    results = x_grad, *_vectors(2, x)
    library.backward(_BACKWARD.pack(*_shape(x), *map(native.address, (grad, x, *vectors, *results))))
    return results


def _suits(images: Sequence[Value], vectors: Sequence[Value | None]) -> bool:
    meta = images[0].meta
    if meta.device.type != "cpu" or len(meta.shape) != 4 or meta.numel < LEAST_ELEMENTS:
        return False
    are_float32 = all(x is not None and x.meta.dtype is torch.float32 for x in vectors)
    return are_float32 and all(x.meta.dtype is torch.bfloat16 and is_channels_last(x) for x in images)


def _forward(op: Op, trace: Trace) -> list[Op] | None:
    x, weight, bias, running_mean, running_variance, training, momentum, epsilon = op.args
    running = [] if running_mean is None and running_variance is None else [running_mean, running_variance]
    result, mean, inverse_deviation = op.output
    if not (training and _suits([x, result], [weight, bias, *running])):
        return None
    build = Builder(trace.namer, op.site, x.meta.device)
    factor, summand = (build.value((x.meta.shape[1], 1, 1), torch.float32) for _ in range(2))
    args = x, weight, bias, running, momentum, epsilon
    build.call(batch_statistics, args, (mean, inverse_deviation, factor, summand), mutates=op.mutates)
    wide = build.cast(x, torch.float32)
    scaled = build.call(aten.mul.Tensor, (wide, factor), build.like(wide.meta))
    normed = build.call(aten.add.Tensor, (scaled, summand), build.like(wide.meta))
    return [*build.ops, Op.cast(normed, result, site=op.site)]


def _backward(op: Op, trace: Trace) -> list[Op] | None:
    grad, x, weight, _, _, mean, inverse_deviation, training, _, wanted = op.args
    vectors = weight, mean, inverse_deviation
    if not (training and _suits([grad, x, *(op.output[:1] if wanted[0] else ())], vectors)):
        return None
    return [Op.call(batch_norm_backward, (grad, x, *vectors, wanted), op.output, site=op.site)]


_REWRITES = {aten.native_batch_norm.default: _forward, aten.native_batch_norm_backward.default: _backward}


def split_batch_norms(trace: Trace, context: Context) -> Trace:
    """Needs channels-last images. Leaves each large batch norm in training as its statistics and pointwise ops."""
    changed = {op: ops for op in trace.ops if op.target in _REWRITES and (ops := _REWRITES[op.target](op, trace))}
    return trace.derive("Batch statistics apart", replaced(trace, changed)) if changed else trace
