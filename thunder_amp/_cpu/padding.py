"""Models ported from TensorFlow pad each image by hand. A convolution can do that itself, without the copy."""

import torch

from thunder_amp._cpu.convolution import geometry_of, is_channels_last, is_native_convolution
from thunder_amp._ir import Flow, Op, Storages, replaced, without_dead_code
from thunder_amp._transforms import Context, Pair

aten = torch.ops.aten


def _margins(pad: Op) -> tuple[int, int] | None:
    """Its rows and columns, if the op adds only zeros, and as many on one side of an image as on the other."""
    if pad.target is not aten.constant_pad_nd.default or pad.kwargs:
        return None
    _, amounts, *value = pad.args  # torch leaves out a value that is its default of 0
    if any(x != 0 for x in value) or len(amounts) > 4 or not all(type(x) is int and x >= 0 for x in amounts):
        return None
    left, right, top, bottom = [*amounts, 0, 0, 0, 0][:4]
    return (top, left) if (left, top) == (right, bottom) else None


def _padding_itself(convolution: Op, pad: Op) -> Op | None:
    """The convolution on the image from before `pad`, if it can give the same result."""
    if (margins := _margins(pad)) is None or (geometry := geometry_of(convolution)) is None:
        return None
    images = pad.args[0], pad.output
    if not (all(x.meta.contiguous for x in images) or all(map(is_channels_last, images))):
        return None  # the layout of the convolution's result might change
    own_margins, *_ = geometry
    padding = [own + more for own, more in zip(own_margins, margins, strict=True)]
    _, weight, bias, stride, _, *other_settings = convolution.args
    args = pad.args[0], weight, bias, stride, padding, *other_settings
    folded = Op.call(convolution.target, args, convolution.output, site=convolution.site)
    return folded if is_native_convolution(folded) else None


def fold_padding(pair: Pair, context: Context) -> Pair:
    """Needs a simplified trace. With a backward nothing changes, since that reads the padded image too."""
    if pair.backward is not None:
        return pair
    trace = pair.forward
    flow, storages = Flow(trace), Storages(trace)
    changed: dict[Op, list[Op]] = {}
    for op in filter(is_native_convolution, trace.ops):
        if op.target is not aten.convolution.default or (pad := flow.maker(op.args[0])) is None:
            continue
        is_unchanged = storages.mutated.isdisjoint(storages.groups((*pad.reads, *pad.writes)))
        if is_unchanged and (folded := _padding_itself(op, pad)):
            changed[op] = [folded]
    if not changed:
        return pair
    return Pair(without_dead_code(trace.derive("Padding in convolutions", replaced(trace, changed))), None)
