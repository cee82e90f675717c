"""Chooses a kernel, and a layout for the cached weight, for each low-precision matrix product on the CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_amp._cache import CachedCasts, Layout
from thunder_amp._cpu import isa, kernels, large_batch, small_batch
from thunder_amp._cpu.batched import is_batch_of_small_products, small_bmm
from thunder_amp._cpu.convolving import convolution_as_product, filter_gradient
from thunder_amp._ir import Flow, Op, Storages, Trace, Value, replaced, without_dead_code
from thunder_amp._transforms import Context, Pair, is_linear

aten = torch.ops.aten

# With products of so many multiplications, a kernel more in the backward is little beside them.
_LONG_WORK = 1 << 28
_CONVOLUTIONS = (aten.convolution.default, convolution_as_product)
_CACHE_BYTES = 16 << 20
_WIDENED: dict[Any, Callable[..., torch.Tensor]] = {
    aten.mm.default: kernels.widened_mm,
    aten.addmm.default: kernels.widened_addmm,
    aten.bmm.default: kernels.widened_bmm,
}


def _is_large_product(op: Op) -> bool:
    if op.target not in _WIDENED or op.kwargs:
        return False
    a, b = (x.meta for x in op.args[-2:])
    same_dtype = all(x.meta.dtype is a.dtype and x.meta.strided for x in op.tensors)
    low = a.device.type == "cpu" and a.dtype in (torch.bfloat16, torch.float16)
    known = all(number.example is not None for x in op.tensors for number in x.meta.numbers)
    return low and same_dtype and known and a.numel * b.example_shape[-1] >= kernels.LEAST_WORK


def is_slow_product(op: Op) -> bool:
    return _is_large_product(op) and not kernels.has_native_products(op.output.meta.dtype)


def takes_long(op: Op) -> bool:
    if op.target in _CONVOLUTIONS and (meta := op.output.meta).device.type == "cpu":
        return bool(meta.numel * math.prod(op.args[1].meta.example_shape[1:]) >= _LONG_WORK)
    if not _is_large_product(op):
        return False
    return is_slow_product(op) or op.args[-2].meta.numel * op.args[-1].meta.example_shape[-1] >= _LONG_WORK


def _is_large_batch(op: Op) -> bool:
    if not (is_linear(op) and _is_large_product(op) and op.output.meta.contiguous):
        return False
    rows, inner = op.args[-2].meta.example_shape
    return large_batch.suits(rows, inner, op.output.meta.example_shape[1], op.output.meta.dtype)


def _is_tall_and_transposed(op: Op) -> bool:
    if op.target is not aten.mm.default or not _is_large_product(op):
        return False
    left = op.args[0].meta
    return left.strides[0] == 1 and left.example_shape[0] > 4 * kernels.TALL_BLOCK


def _kernel_for(op: Op) -> tuple[Callable[..., torch.Tensor], Sequence[Any]] | None:
    """With its arguments."""
    if is_slow_product(op):
        return _WIDENED[op.target], op.args
    if _is_large_batch(op):
        return large_batch.large_mm, (*op.args[-2:], op.args[0] if op.target is aten.addmm.default else None)
    if _is_tall_and_transposed(op):
        return kernels.tall_mm, op.args
    return (small_bmm, op.args) if is_batch_of_small_products(op) else None


def choose_products(trace: Trace, context: Context) -> Trace:
    """Needs a fused trace. Leaves each unfused product for which torch's kernel is slow to a faster one."""
    changed = {op: [Op.call(*call, op.output, site=op.site)] for op in trace.ops if (call := _kernel_for(op))}
    return trace.derive("Choice of CPU kernels", replaced(trace, changed)) if changed else trace


def _widening(op: Op, wide: Value, flow: Flow) -> tuple[Callable[..., torch.Tensor], Sequence[Any]] | None:
    """The kernel that gives a product's result in float32, with its arguments."""
    if op.target is filter_gradient:
        return filter_gradient, (*op.args[:-1], torch.float32)
    if op.target is not aten.mm.default:
        return None
    view = flow.maker(op.args[0])
    if view is not None and view.target is aten.t.default and small_batch.suits(view.args[0], wide):
        return small_batch.widened_weight_gradient, (view.args[0], op.args[1])
    return (large_batch.large_mm_to_float32, op.args) if _is_large_batch(op) and not is_slow_product(op) else None


def widen_in_products(trace: Trace, context: Context) -> Trace:
    """Needs convolutions as products. One of ours whose result is only cast to float32, as a weight's gradient is,
    then stores that itself."""
    flow, storages = Flow(trace), Storages(trace)
    changed: dict[Op, list[Op]] = {}
    for op in trace.ops:
        if op.target not in (aten.mm.default, filter_gradient) or not storages.mutated.isdisjoint(op.writes):
            continue
        reader = flow.only_reader(op.output)
        view = reader if reader is not None and reader.target is aten.as_strided.default else None
        cast = flow.only_reader(view.output) if view else reader
        if cast is None or not cast.is_cast or cast.output.meta != cast.args[0].meta.to(torch.float32):
            continue
        wide = Value(trace.namer.numbered(), op.output.meta.to(torch.float32)) if view else cast.output
        if (call := _widening(op, wide, flow)) is not None:
            stands_for = [op, view, cast] if view else [op, cast]
            changed |= {op: [Op.call(*call, wide, site=op.site, subsymbols=stands_for)], cast: []}
            if view:
                views = {cast.output.name: wide.name}
                changed[view] = [view.from_bsym(args=(wide, *view.args[1:]), output=cast.output, views=views)]
    if not changed:
        return trace
    return without_dead_code(trace.derive("Casts of gradients in their products", replaced(trace, changed)))


def _is_only_second_factor(operand: Value, product: Op) -> bool:
    *others, second = product.inputs
    return second.name == operand.name and all(x.name != operand.name for x in others)


def _products_with(copy: Value, flow: Flow) -> tuple[list[Op], bool] | None:
    """The products whose second operand is `copy`, and whether they transpose it; None if it has other uses."""
    users = flow.readers(copy)
    transposed = all(op.target is aten.t.default for op in users)
    operands = [op.output for op in users] if transposed else [copy]
    products = []
    for operand in operands:
        for op in flow.readers(operand):
            if not (is_linear(op) and _is_large_product(op) and _is_only_second_factor(operand, op)):
                return None
            products.append(op)
    return (products, transposed) if products and not copy.meta.numbers else None


def arrange_weights(pair: Pair, context: Context) -> Pair:
    """Needs the weight cache's look-ups. Without a backward, they then ask for the layouts that suit the products."""
    if pair.backward is not None:
        return pair
    trace = pair.forward
    flow = Flow(trace)
    copies = [copy for op in trace.ops if isinstance(op.target, CachedCasts) for copy in op.output]
    fit_the_cache = sum(copy.meta.nbytes for copy in copies) <= _CACHE_BYTES
    changed: dict[Op, Op] = {}
    renames: dict[str, Value] = {}

    def choose(copy: Value) -> Layout | None:
        if (found := _products_with(copy, flow)) is None:
            return None
        products, transposed = found
        if kernels.has_native_products(copy.meta.dtype):
            for op in products:
                args, name = (op.args[-2], copy, *op.args[:-2]), trace.namer.numbered("cached_linear")
                changed[op] = Op.call(small_batch.CachedLinear(transposed), args, op.output, name=name, site=op.site)
            # Our kernel is the quicker to start. oneDNN's is the better at reading memory while it multiplies.
            is_small = all(
                small_batch.suits(op.args[-2], copy) and (fit_the_cache or op.output.meta.example_shape[0] <= 2)
                for op in products
            )
            widens = isa.WIDENS and copy.meta.dtype is torch.bfloat16  # then ours is the faster for any size
            if is_small or widens:
                return kernels.ROW_MAJOR if transposed else kernels.COLUMN_MAJOR
            return kernels.PACKED_FOR_TRANSPOSED if transposed else kernels.PACKED_FOR_PLAIN
        if transposed or copy.meta.strides[0] == 1:
            return None
        renames[copy.name] = Value(copy.name, replace(copy.meta, strides=(1, copy.meta.shape[0])))
        return kernels.COLUMN_MAJOR

    for op in trace.ops:
        if isinstance(op.target, CachedCasts) and any(layouts := [choose(copy) for copy in op.output]):
            requests = [replace(r, layout=layout) for r, layout in zip(op.target.requests, layouts, strict=True)]
            output = [renames.get(copy.name, copy) for copy in op.output]
            changed[op] = op.from_bsym(target=op.target.asking(requests), output=output)
    if not changed:
        return pair
    ops = [changed.get(op, op).renamed(renames) for op in trace.ops]
    return Pair(without_dead_code(trace.derive("Choice of weight layouts", ops)), None)
