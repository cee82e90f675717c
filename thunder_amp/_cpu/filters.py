"""In inference, the weight cache keeps each convolution's filters in the layout that its kernel reads."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from thunder_amp._cache import CachedCasts, Layout
from thunder_amp._cpu.convolution import geometry_of, is_channels_last, is_native_convolution
from thunder_amp._cpu.convolving import convolution_and_norm, convolution_as_product
from thunder_amp._ir import Flow, Op, Value
from thunder_amp._torch import onednn
from thunder_amp._transforms import Context, Pair

aten = torch.ops.aten

_CHANNELS_LAST = Layout("channels-last", lambda weight: weight.contiguous(memory_format=torch.channels_last))


def packed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: onednn.Geometry) -> Tensor:
    """`weight` is the cache's copy: plain when it is new, and packed once it has been reused."""
    if weight.is_mkldnn:
        return onednn.convolution(x, weight, bias, geometry)
    padding, stride, dilation, groups = geometry
    return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _packable_geometry(op: Op) -> onednn.Geometry | None:
    if op.target is not aten.convolution.default or not is_native_convolution(op):
        return None
    return geometry_of(op) if all(map(is_channels_last, (op.args[0], op.output))) else None


def _is_only_its_filters(copy: Value, op: Op) -> bool:
    return [index for index, x in enumerate(op.inputs) if x.name == copy.name] == [1]


def _layout(copy: Value, readers: list[Op], changed: dict[Op, Op]) -> Layout | None:
    """The convolutions that must then be others are added to `changed`."""
    if copy.meta.numbers or not readers or not all(_is_only_its_filters(copy, op) for op in readers):
        return None
    if all(op.target in (convolution_as_product, convolution_and_norm) for op in readers):
        return None if copy.meta.shape[2:] == (1, 1) else _CHANNELS_LAST
    geometries = set(map(_packable_geometry, readers))
    if len(geometries) != 1 or (geometry := geometries.pop()) is None:
        return None
    changed |= {op: Op.call(packed_convolution, (*op.args[:3], geometry), op.output, site=op.site) for op in readers}
    # The input's shape is only a hint, so that traces for other shapes share the copy.
    pack = functools.partial(onednn.pack_filters, geometry=geometry, input_shape=readers[0].args[0].meta.example_shape)
    return Layout(f"packed for {geometry}", pack)


def arrange_filters(pair: Pair, context: Context) -> Pair:
    """Needs the weight cache's look-ups. Without a backward, they then ask for those layouts."""
    if pair.backward is not None:
        return pair
    trace, flow = pair.forward, Flow(pair.forward)
    changed: dict[Op, Op] = {}
    for op in trace.ops:
        if not isinstance(op.target, CachedCasts):
            continue
        if any(layouts := [_layout(copy, flow.readers(copy), changed) for copy in op.output]):
            requests = [replace(r, layout=new or r.layout) for r, new in zip(op.target.requests, layouts, strict=True)]
            changed[op] = op.from_bsym(target=op.target.asking(requests))
    if not changed:
        return pair
    return Pair(trace.derive("Choice of filter layouts", [changed.get(op, op) for op in trace.ops]), None)
