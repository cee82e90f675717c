"""With channels last, a 1 x 1 convolution is a matrix product, and a product can write into a kept buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu.convolution import is_channels_last, is_native_convolution
from thunder_amp._ir import Op, Trace, replaced
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten


def _pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])


def _new_image(like: Tensor, channels: int) -> Tensor:
    batch, _, height, width = like.shape
    strides = height * width * channels, 1, width * channels, channels
    return _buffers.empty_strided((batch, channels, height, width), strides, like.dtype)


def pixelwise_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out, matrix = _new_image(x, len(weight)), weight.flatten(1).t()
    if bias is None:
        torch.mm(_pixels(x), matrix, out=_pixels(out))
    else:
        torch.addmm(bias, _pixels(x), matrix, out=_pixels(out))
    return out


def pixelwise_convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows = _pixels(grad)
    x_grad = weight_grad = None
    if wanted[0]:
        x_grad = _new_image(x, x.shape[1])
        torch.mm(rows, weight.flatten(1), out=_pixels(x_grad))
    if wanted[1]:
        inputs = x.shape[1]  # as the convolution's own gradient, it has the strides of channels last
        weight_grad = _buffers.empty_strided(weight.shape, (inputs, 1, inputs, inputs), weight.dtype)
        torch.mm(rows.t(), _pixels(x), out=weight_grad.flatten(1))
    return x_grad, weight_grad, rows.sum(0) if wanted[2] else None


def _is_pixelwise(op: Op) -> bool:
    if not is_native_convolution(op):
        return False
    if op.target is aten.convolution.default:
        x, weight, _, stride, padding, _, transposed, _, groups = op.args
        images = x, op.output
    else:
        grad, x, weight, _, stride, padding, _, transposed, _, groups, _ = op.args
        images = grad, x
    is_plain = not transposed and groups == 1 and set(stride) == {1} and set(padding) == {0}
    return is_plain and weight.meta.shape[2:] == (1, 1) and all(map(is_channels_last, images))


def multiply_pixels(trace: Trace, context: Context) -> Trace:
    """Needs channels-last convolutions. Leaves those with 1 x 1 filters, and no stride, as products."""
    changed: dict[Op, list[Op]] = {}
    for op in filter(_is_pixelwise, trace.ops):
        if op.target is aten.convolution.default:
            changed[op] = [Op.call(pixelwise_convolution, op.args[:3], op.output, site=op.site)]
        else:
            changed[op] = [
                Op.call(pixelwise_convolution_backward, (*op.args[:3], op.args[-1]), op.output, site=op.site)
            ]
    return trace.derive("Convolutions as products", replaced(trace, changed)) if changed else trace
