"""Convolutional networks: channels last from one convolution to the next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thunder_amp._cpu import kernels
from thunder_amp._ir import Names, Number, Op, Storages, TensorMeta, Trace, Value, dense_meta, map_leaves
from thunder_amp._torch import onednn
from thunder_amp._torch.overloads import is_pointwise
from thunder_amp._transforms import ALWAYS_CONTIGUOUS, Context, Pair, aligned, rejoined

aten = torch.ops.aten

_CHANNELS_LAST = (0, 2, 3, 1)
# For each convolution, the positions of the images among its arguments.
_CONVOLUTIONS: dict[Any, tuple[int, ...]] = {aten.convolution.default: (0,), aten.convolution_backward.default: (0, 1)}
# Besides the pointwise ops, these give their images the layout of those that they get.
_FOLLOWERS = {aten.native_batch_norm, aten.native_batch_norm_backward, aten.cat, aten.mean, aten.sum}
_FOLLOWERS |= {aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward, aten.avg_pool2d}
_FOLLOWERS |= {aten.avg_pool2d_backward, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool2d_backward}
_FOLLOWERS |= {aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.gelu, aten.hardtanh, aten.hardswish}
_FOLLOWERS |= {aten.constant_pad_nd}


def _is_image(value: Any) -> bool:
    """Whether it has four dimensions, and the two layouts differ for it."""
    if not isinstance(value, Value) or len(shape := value.meta.shape) != 4:
        return False
    return shape[1] != 1 and shape[2:] != (1, 1)


def _channels_last(meta: TensorMeta) -> TensorMeta:
    return dense_meta(meta.shape, meta.dtype, meta.device, _CHANNELS_LAST)


def is_channels_last(image: Value) -> bool:
    return image.meta == _channels_last(image.meta)


class _Settings(NamedTuple):
    """A convolution's arguments after its tensors. A size for both dimensions may be given just once."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    @classmethod
    def of(cls, convolution: Op) -> "_Settings":
        """Of the forward or the backward."""
        start = 3 if convolution.target is aten.convolution.default else 4
        return cls(*convolution.args[start : start + len(cls._fields)])

    @property
    def vary(self) -> bool:
        return any(isinstance(size, Number) for size in (*self.stride, *self.padding, *self.dilation))


def _goes_wrong_with_channels_last(op: Op) -> bool:
    """The shapes for which oneDNN's kernels for that layout give garbage."""
    is_forward, settings = op.target is aten.convolution.default, _Settings.of(op)
    result, x = (op.output, op.args[0]) if is_forward else op.args[:2]
    widths, stride = (x.meta.shape[3], result.meta.shape[3]), settings.stride[-1]
    # With a stride, an image of one column goes wrong. A width that varies may become 1.
    if 1 in widths or (stride != 1 and any(isinstance(width, Number) for width in widths)):
        return True
    if is_forward:
        return False
    # These spoil the filters' gradient.
    strided_over = result if settings.transposed else x
    is_narrower_than_stride = stride != 1 and strided_over.meta.shape[3] < stride
    return is_narrower_than_stride or settings.dilation[0] != 1


def is_native_convolution(op: Op) -> bool:
    """Whether it is a convolution of images, or the backward of one, that oneDNN computes in low precision.

    Kernels and layouts are chosen by its settings, so those must be the same in every call.
    """
    if op.target not in _CONVOLUTIONS or not all(_is_image(op.args[index]) for index in _CONVOLUTIONS[op.target]):
        return False
    if _Settings.of(op).vary or _goes_wrong_with_channels_last(op):
        return False
    meta = op.args[0].meta
    is_low = meta.device.type == "cpu" and meta.dtype in (torch.bfloat16, torch.float16)
    return is_low and meta.numel > 0 and kernels.has_native_products(meta.dtype)


def geometry_of(convolution: Op) -> onednn.Geometry | None:
    """Of the forward or the backward. None if the convolution is transposed."""
    settings = _Settings.of(convolution)
    padding, stride, dilation = ((x[0], x[-1]) for x in (settings.padding, settings.stride, settings.dilation))
    return None if settings.transposed else (padding, stride, dilation, settings.groups)


class _Relayout:
    """Gives each image that a convolution or its follower makes a channels-last twin, under a new name.

    The old name becomes a copy in eager's layout. It is dropped unless something else reads it.
    """

    def __init__(self, names: Names) -> None:
        self._names = names
        self._twins: dict[str, Value] = {}

    def run(self, trace: Trace) -> list[Op]:
        storages = Storages(trace)
        ops: list[Op] = []
        for op in trace.ops:
            images = [x for x in op.outputs if _is_image(x)]
            is_fresh = not op.views and storages.mutated.isdisjoint(op.writes)
            ranks_suit = all(isinstance(x, Value) and len(x.meta.shape) <= 4 for x in op.outputs)
            can_move = is_fresh and ranks_suit and all(x.meta.contiguous for x in images)
            if not can_move or not (is_native_convolution(op) or self._follows(op)):
                ops.append(op)
                continue
            positions = _CONVOLUTIONS.get(op.target)
            read = [op.args[index] for index in positions] if positions else filter(_is_image, op.inputs)
            renames = {x.name: self._twin(x, op, ops, storages) for x in read}
            # Where the layouts coincide, dimensions of size 1 still get the other's strides, which later ops heed.
            made = [x for x in op.outputs if len(x.meta.shape) == 4 and x.meta.contiguous]
            twins = {x.name: Value(self._names.numbered(), _channels_last(x.meta)) for x in made}
            output = map_leaves(lambda x: twins.get(x.name, x) if isinstance(x, Value) else x, op.output)  # noqa: B023
            ops.append(op.renamed(renames).from_bsym(output=output))
            ops += [_as_eagers(twins[x.name], x, op) for x in made]
            self._twins.update({x.name: twins[x.name] for x in images})
        return ops

    def _follows(self, op: Op) -> bool:
        packet = getattr(op.target, "overloadpacket", None)
        if packet in (aten.clone, *ALWAYS_CONTIGUOUS) or op.keep or self._twins.keys().isdisjoint(op.reads):
            return False
        return op.is_cast or packet in _FOLLOWERS or (is_pointwise(op.target) and not op.mutates)

    def _twin(self, image: Value, reader: Op, ops: list[Op], storages: Storages) -> Value:
        if image.name in self._twins or is_channels_last(image):
            return self._twins.get(image.name, image)
        twin = Value(self._names.numbered(), _channels_last(image.meta))
        ops.append(_copy(image, twin, torch.channels_last, reader))
        if storages.group(image.name) not in storages.mutated:
            self._twins[image.name] = twin
        return twin


def _copy(source: Value, result: Value, layout: torch.memory_format, beside: Op) -> Op:
    return Op.call(aten.clone.default, (source,), result, {"memory_format": layout}, site=beside.site)


def _as_eagers(twin: Value, result: Value, beside: Op) -> Op:
    if _is_image(result):
        return _copy(twin, result, torch.contiguous_format, beside)
    args = twin, list(result.meta.shape), list(result.meta.strides)
    return Op.call(aten.as_strided.default, args, result, site=beside.site, views={result.name: twin.name})


def use_channels_last(pair: Pair, context: Context) -> Pair:
    """Needs simplified traces. What leaves them, and what any other op reads, keeps eager's strides."""
    if not any(map(is_native_convolution, pair.forward.ops)):
        return pair
    forward, backward = pair = aligned(pair)
    relayout = _Relayout(forward.namer)
    return rejoined("Channels last", pair, relayout.run(forward), relayout.run(backward) if backward else [])
