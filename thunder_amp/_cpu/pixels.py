"""With channels last, a 1 x 1 convolution is a matrix product, and a product can write into a kept buffer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu.convolution import channels_last, is_channels_last, is_native_convolution
from thunder_amp._cpu.large_batch import Finish, multiply_into, needs_library, suits
from thunder_amp._ir import Builder, Flow, Op, Storages, Trace, Value, replaced
from thunder_amp._transforms.passes import Context, Pair

aten = torch.ops.aten


def _pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _new_image(like: Tensor, channels: int) -> Tensor:
    batch, _, height, width = like.shape
    strides = height * width * channels, 1, width * channels, channels
    return _buffers.empty_strided((batch, channels, height, width), strides, like.dtype)


def strided_pixels(x: Tensor, stride: Sequence[int]) -> Tensor:
    """All that a 1 x 1 filter with this stride sees."""
    seen = x[:, :, :: stride[0], :: stride[-1]]
    return _new_image(seen, x.shape[1]).copy_(seen)


@needs_library
def pixelwise_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _new_image(x, len(weight))
    multiply_into(_pixels(out), _pixels(x), weight.flatten(1).t(), bias)
    return out


@needs_library
def pixelwise_convolution_and_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Sequence[Any], residual: Tensor | None, rectifies: bool
) -> Tensor:
    out = _new_image(x, len(weight))
    finish = Finish._make((*norm, None if residual is None else _pixels(residual), rectifies))
    multiply_into(_pixels(out), _pixels(x), weight.flatten(1).t(), bias, finish)
    return out


@needs_library
def pixelwise_convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows = _pixels(grad)
    x_grad = weight_grad = None
    if wanted[0]:
        x_grad = _new_image(x, x.shape[1])
        multiply_into(_pixels(x_grad), rows, weight.flatten(1))
    if wanted[1]:
        inputs = x.shape[1]  # as the convolution's own gradient, it has the strides of channels last
        weight_grad = _buffers.empty_strided(weight.shape, (inputs, 1, inputs, inputs), weight.dtype)
        multiply_into(weight_grad.flatten(1), rows.t(), _pixels(x))
    return x_grad, weight_grad, rows.sum(0) if wanted[2] else None


def _is_pixelwise(op: Op) -> bool:
    if not is_native_convolution(op):
        return False
    if op.target is aten.convolution.default:
        x, weight, _, _, padding, _, transposed, _, groups = op.args
        images, stride = (x, op.output), [1]  # the forward can pick its pixels
    else:
        grad, x, weight, _, stride, padding, _, transposed, _, groups, _ = op.args
        images = grad, x
    is_plain = not transposed and groups == 1 and set(stride) == {1} and set(padding) == {0}
    return is_plain and weight.meta.shape[2:] == (1, 1) and all(map(is_channels_last, images))


def multiply_pixels(trace: Trace, context: Context) -> Trace:
    """Needs channels-last convolutions. Leaves those with 1 x 1 filters as products."""
    changed: dict[Op, list[Op]] = {}
    for op in filter(_is_pixelwise, trace.ops):
        if op.target is aten.convolution.default:
            (x, weight, bias, stride), build = op.args[:4], Builder(trace.namer, op.site, op.output.meta.device)
            if set(stride) != {1}:
                shape = *x.meta.shape[:2], *op.output.meta.shape[2:]
                x = build.call(strided_pixels, (x, stride), build.like(channels_last(replace(x.meta, shape=shape))))
            build.call(pixelwise_convolution, (x, weight, bias), op.output)
            changed[op] = build.ops
        else:
            changed[op] = [
                Op.call(pixelwise_convolution_backward, (*op.args[:3], op.args[-1]), op.output, site=op.site)
            ]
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
    return chain, residual


def normalize_in_products(pair: Pair, context: Context) -> Pair:
    """Needs convolutions as products, and no unread results. A product then also does what follows it in a ResNet."""
    trace = pair.forward
    flow, storages = Flow(trace), Storages(trace)
    changed: dict[Op, list[Op]] = {}
    for op in trace.ops:
        if op.target is not pixelwise_convolution:
            continue
        outputs, inputs = op.args[1].meta.example_shape[:2]
        chain, residual = _followers(op, flow, changed)
        if not chain or not suits(op.output.meta.numel // outputs, inputs, outputs, op.output.meta.dtype):
            continue
        # The product moves to the place of the last.
        read = storages.groups(name for step in (op, *chain) for name in step.reads)
        if (result := chain[-1].outputs[0]).meta == op.output.meta and storages.mutated.isdisjoint(read):
            norm = (*chain[0].args[1:5], chain[0].args[7])
            args = *op.args, norm, residual, chain[-1].target is aten.relu.default
            changed |= {step: [] for step in (op, *chain)}
            changed[chain[-1]] = [Op.call(pixelwise_convolution_and_norm, args, result, site=op.site)]
    if not changed:
        return pair
    return Pair(trace.derive("Batch norms in their products", replaced(trace, changed)), pair.backward)
