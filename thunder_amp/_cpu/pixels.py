"""Leaves channels-last convolutions to the kernels that make matrix products of them."""

import math

import torch

from thunder_amp._cpu.convolution import geometry_of, is_channels_last, is_native_convolution
from thunder_amp._cpu.convolving import convolution_and_norm, convolution_as_product, filter_gradient, image_gradient
from thunder_amp._cpu.large_batch import UNBOUNDED, Bounds, suits
from thunder_amp._ir import Builder, Flow, Op, Storages, Trace, Value, replaced
from thunder_amp._transforms import Context, Pair

aten = torch.ops.aten

_LARGEST = torch.finfo(torch.bfloat16).max


def _suits_our_product(weight: Value, result: Value) -> bool:
    outputs = weight.meta.example_shape[0]
    return suits(result.meta.numel // outputs, weight.meta.numel // outputs, outputs, result.meta.dtype)


def _as_products(op: Op, trace: Trace) -> list[Op] | None:
    """oneDNN keeps the filters of several taps, unless they suit our product."""
    if not is_native_convolution(op) or (geometry := geometry_of(op)) is None:
        return None
    is_forward = op.target is aten.convolution.default
    result, x, weight = (op.output, *op.args[:2]) if is_forward else op.args[:3]
    padding, stride, _, groups = geometry
    if groups != 1 or not all(map(is_channels_last, (x, result))):
        return None
    is_pixelwise = weight.meta.shape[2:] == (1, 1) and set(padding) == {0} and (is_forward or set(stride) == {1})
    if not (is_pixelwise or _suits_our_product(weight, result)):
        return None
    if is_forward:
        return [Op.call(convolution_as_product, (*op.args[:3], geometry), op.output, site=op.site)]
    build, grad = Builder(trace.namer, op.site, x.meta.device), result
    x_grad, weight_grad, bias_grad = op.output
    if x_grad is not None:
        build.call(image_gradient, (grad, x, weight, geometry), x_grad)
    if weight_grad is not None:
        build.call(filter_gradient, (grad, x, list(weight.meta.shape), geometry, weight_grad.meta.dtype), weight_grad)
    if bias_grad is not None:
        build.call(aten.sum.dim_IntList, (grad, [0, 2, 3]), bias_grad)
    return build.ops


def multiply_pixels(trace: Trace, context: Context) -> Trace:
    """Needs channels-last convolutions. Leaves them as products where that is the faster."""
    changed = {op: products for op in trace.ops if (products := _as_products(op, trace))}
    return trace.derive("Convolutions as products", replaced(trace, changed)) if changed else trace


def _is_plain_norm(op: Op) -> bool:
    """With running statistics, a weight and a bias, and no reader for its other results."""
    if op.target is not aten.native_batch_norm.default or len(op.outputs) > 1:
        return False
    _, *vectors, training, _, _ = op.args
    return not training and all(isinstance(x, Value) and x.meta.dtype is torch.float32 for x in vectors)


def _bounds(op: Op) -> Bounds | None:
    """Between which it clamps, if it is a ReLU or a ReLU6 or the like."""
    if op.target is aten.relu.default:
        return 0.0, math.inf
    if op.target is aten.hardtanh.default and len(op.args) == 3 and all(type(x) in (int, float) for x in op.args[1:]):
        least, most = op.args[1:]
        return (least, most) if -_LARGEST <= least <= most <= _LARGEST else None
    return None


def _followers(convolution: Op, flow: Flow, taken: dict[Op, list[Op]]) -> tuple[list[Op], Value | None]:
    """The batch norm, the sum and the clamp that alone read its result in turn, and what that sum adds."""
    if (norm := flow.only_reader(convolution.output)) is None or not _is_plain_norm(norm):
        return [], None
    chain, residual = [norm], None
    (result,) = norm.outputs
    if (add := flow.only_reader(result)) is not None and add.target is aten.add.Tensor and add not in taken:
        others = [x for x in add.args if isinstance(x, Value) and x.name != result.name and x.meta == result.meta]
        if others and not add.kwargs:
            chain, residual = [norm, add], others[0]
    if (last := flow.only_reader(chain[-1].outputs[0])) is not None and _bounds(last):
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
        x, weight, bias, geometry = op.args
        if not chain or not _suits_our_product(weight, op.output):
            continue
        # The product moves to the place of the chain's last op, so nothing may write into what they read.
        norm, last = chain[0], chain[-1]
        read = storages.groups(name for step in (op, *chain) for name in step.reads)
        if (result := last.outputs[0]).meta == op.output.meta and storages.mutated.isdisjoint(read):
            _, *vectors, _, _, epsilon = norm.args
            args = x, weight, bias, *vectors, residual, geometry, epsilon, _bounds(last) or UNBOUNDED
            changed |= {step: [] for step in (op, *chain)}
            changed[last] = [Op.call(convolution_and_norm, args, result, site=op.site)]
    if not changed:
        return pair
    return Pair(trace.derive("Batch norms in their products", replaced(trace, changed)), pair.backward)
