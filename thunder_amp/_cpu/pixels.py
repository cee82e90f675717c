"""With channels last, a convolution is a matrix product, and a product can write into a kept buffer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa
from thunder_amp._cpu.convolution import geometry_of, is_channels_last, is_native_convolution
from thunder_amp._cpu.large_batch import Finish, multiply_into, needs_library, suits, would_copy_windows
from thunder_amp._cpu.windows import Windows
from thunder_amp._ir import Flow, Op, Storages, Trace, Value, replaced
from thunder_amp._torch.onednn import Geometry
from thunder_amp._transforms import Context, Pair

aten = torch.ops.aten


def _pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _new_image(batch: int, channels: int, height: int, width: int, dtype: torch.dtype) -> Tensor:
    strides = height * width * channels, 1, width * channels, channels
    return _buffers.empty_strided((batch, channels, height, width), strides, dtype)


def _convolve(windows: Windows, filters: Tensor, bias: Tensor | None = None, finish: Finish | None = None) -> Tensor:
    """`filters` has a row for each column of the windows."""
    out = _new_image(len(windows.images), filters.shape[1], windows.y.positions, windows.x.positions, filters.dtype)
    multiply_into(_pixels(out), windows.as_factor(), filters, bias, finish)
    return out


def _matrix(filters: Tensor) -> Tensor:
    """A view, if they are channels-last."""
    return filters.permute(0, 2, 3, 1).flatten(1).t()


@needs_library
def convolution_as_product(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return _convolve(Windows.of(x, weight.shape[2:], *geometry[:3]), _matrix(weight), bias)


@needs_library
def convolution_and_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    norm: Sequence[Any],
    residual: Tensor | None,
    rectifies: bool,
) -> Tensor:
    finish = Finish._make((*norm, None if residual is None else _pixels(residual), rectifies))
    return _convolve(Windows.of(x, weight.shape[2:], *geometry[:3]), _matrix(weight), bias, finish)


def _torchs_gradient(index: int, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    padding, stride, dilation, _ = geometry
    settings = None, stride, padding, dilation, False, (0, 0), 1, (index == 0, index == 1, False)
    gradient: Tensor = aten.convolution_backward.default(grad, x, weight, *settings)[index]
    return gradient.contiguous(memory_format=torch.channels_last)


def _image_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, windows: Windows) -> Tensor:
    if set(geometry[1]) != {1}:  # with a stride, most of the product would be with zeros
        return _torchs_gradient(0, grad, x, weight, geometry)
    by_tap = weight.flatten(2).permute(2, 0, 1)
    mirrored = (by_tap.contiguous().flip(0) if len(by_tap) > 1 else by_tap).flatten(0, 1)
    windows = Windows(grad.permute(0, 2, 3, 1), windows.y.backward(), windows.x.backward())
    if would_copy_windows(windows.as_factor(), mirrored, grad.dtype):
        return _torchs_gradient(0, grad, x, weight, geometry)
    return _convolve(windows, mirrored)


def _filter_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, windows: Windows) -> Tensor:
    outputs, inputs, height, width = weight.shape  # as the convolution's own gradient, it is channels-last
    out = _new_image(outputs, inputs, height, width, weight.dtype)
    factors = _pixels(grad).t(), windows.as_factor()
    if would_copy_windows(*factors, grad.dtype):
        return out.copy_(_torchs_gradient(1, grad, x, weight, geometry))
    multiply_into(_matrix(out).t(), *factors)
    return out


@needs_library
def convolution_backward_as_products(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Its products have other shapes than the forward's. oneDNN takes each that does not suit our kernel."""
    args = grad, x, weight, geometry, Windows.of(x, weight.shape[2:], *geometry[:3])
    x_grad = _image_gradient(*args) if wanted[0] else None
    weight_grad = _filter_gradient(*args) if wanted[1] else None
    return x_grad, weight_grad, _pixels(grad).sum(0) if wanted[2] else None


def _suits_our_product(weight: Value, result: Value) -> bool:
    outputs = weight.meta.example_shape[0]
    return suits(result.meta.numel // outputs, weight.meta.numel // outputs, outputs, result.meta.dtype)


def _as_product(op: Op) -> Op | None:
    """oneDNN keeps the filters of several taps, unless our product multiplies faster than its instructions do."""
    if not is_native_convolution(op) or (geometry := geometry_of(op)) is None:
        return None
    is_forward = op.target is aten.convolution.default
    result, x, weight = (op.output, *op.args[:2]) if is_forward else op.args[:3]
    padding, stride, _, groups = geometry
    if groups != 1 or not all(map(is_channels_last, (x, result))):
        return None
    is_pixelwise = weight.meta.shape[2:] == (1, 1) and set(padding) == {0} and (is_forward or set(stride) == {1})
    if not (is_pixelwise or (isa.WIDENS and _suits_our_product(weight, result))):
        return None
    if is_forward:
        return Op.call(convolution_as_product, (*op.args[:3], geometry), op.output, site=op.site)
    return Op.call(convolution_backward_as_products, (*op.args[:3], geometry, op.args[-1]), op.output, site=op.site)


def multiply_pixels(trace: Trace, context: Context) -> Trace:
    """Needs channels-last convolutions. Leaves them as products where that is the faster."""
    changed = {op: [product] for op in trace.ops if (product := _as_product(op))}
    return trace.derive("Convolutions as products", replaced(trace, changed)) if changed else trace


def _is_plain_norm(op: Op | None) -> bool:
    """With running statistics, a weight and a bias, and no reader for its other results."""
    if op is None or op.target is not aten.native_batch_norm.default or op.args[5] or len(op.outputs) > 1:
        return False
    return all(isinstance(x, Value) and x.meta.dtype is torch.float32 for x in op.args[1:5])


def _followers(convolution: Op, flow: Flow, taken: dict[Op, list[Op]]) -> tuple[list[Op], Value | None]:
    """The batch norm, the sum and the ReLU that alone read its result in turn, and what that sum adds."""
    if (norm := flow.only_reader(convolution.output)) is None or not _is_plain_norm(norm):
        return [], None
    chain, residual = [norm], None
    (result,) = norm.outputs
    if (add := flow.only_reader(result)) is not None and add.target is aten.add.Tensor and add not in taken:
        others = [x for x in add.args if isinstance(x, Value) and x.name != result.name and x.meta == result.meta]
        if others and not add.kwargs:
            chain, residual = [norm, add], others[0]
    if (last := flow.only_reader(chain[-1].outputs[0])) is not None and last.target is aten.relu.default:
        chain.append(last)
    if any(op.target is aten.max_pool2d.default for op in flow.readers(chain[-1].outputs[0])):
        return [], None  # they are fused with the pooling, which alone would stay with torch's slow kernel
    return chain, residual


def normalize_in_products(pair: Pair, context: Context) -> Pair:
    """Needs convolutions as products, and no unread results. A product then also does what follows it in a ResNet."""
    trace = pair.forward
    flow, storages = Flow(trace), Storages(trace)
    changed: dict[Op, list[Op]] = {}
    for op in trace.ops:
        if op.target is not convolution_as_product:
            continue
        chain, residual = _followers(op, flow, changed)
        if not chain or not _suits_our_product(op.args[1], op.output):
            continue
        # The product moves to the place of the last.
        read = storages.groups(name for step in (op, *chain) for name in step.reads)
        if (result := chain[-1].outputs[0]).meta == op.output.meta and storages.mutated.isdisjoint(read):
            norm = (*chain[0].args[1:5], chain[0].args[7])
            args = *op.args, norm, residual, chain[-1].target is aten.relu.default
            changed |= {step: [] for step in (op, *chain)}
            changed[chain[-1]] = [Op.call(convolution_and_norm, args, result, site=op.site)]
    if not changed:
        return pair
    return Pair(trace.derive("Batch norms in their products", replaced(trace, changed)), pair.backward)
