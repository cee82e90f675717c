"""Has the large tensors of a finished trace made in the buffers that are kept from step to step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._buffers import Use
from thunder_amp._cache import CachedCasts, Pooled
from thunder_amp._cpu.kernels import widened_addmm, widened_bmm, widened_mm
from thunder_amp._cpu.large_batch import large_mm
from thunder_amp._cpu.small_batch import CachedLinear
from thunder_amp._ir import Op, Storages, Trace, Value, leaves
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import is_pointwise, out_variant
from thunder_amp._transforms import Context, Pair

aten = torch.ops.aten

_WRITERS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.cat.default}
_WRITERS |= {aten.gelu.default, aten.index_select.default, aten._softmax.default, aten._log_softmax.default}
# Nothing else holds what these return.
_PRODUCTS: tuple[Any, ...] = (aten.mm.default, aten.addmm.default, aten.bmm.default, large_mm)
_PRODUCTS += (widened_mm, widened_addmm, widened_bmm)


def _is_large(value: Any) -> bool:
    if not isinstance(value, Value) or value.meta.device.type != "cpu" or not value.meta.strided:
        return False
    return value.meta.nbytes >= _buffers.LEAST_BYTES and all(x.example is not None for x in value.meta.numbers)


def reserve_buffers(pair: Pair, context: Context) -> Pair:
    """Needs the weight cache's look-ups. A forward that makes large tensors then begins by telling the pool."""
    forward, backward = pair
    ops = [*forward.ops, *(backward.ops if backward else ())]
    if not any(_is_large(x) for op in ops if not op.is_view for x in op.outputs):
        return pair
    pooled = Pooled.UNKEPT if backward is None else Pooled.TRAINABLE
    ops = [Op.call(_buffers.Reservation(), (), None, name="reserve_buffers", keep=True)]
    for op in forward.ops:
        if isinstance(lookup := op.target, CachedCasts):
            op = op.from_bsym(target=CachedCasts(lookup.requests, lookup.lifetime, pooled=pooled))
        ops.append(op)
    return Pair(forward.derive("Reservation of buffers", ops), backward)


def use_buffers(trace: Trace, context: Context) -> Trace:
    """Needs a fused trace. Leaves torch's ops writing into buffers. Regions and our own kernels take theirs."""
    ops, spent = [], _spent_products(trace)
    # Fusion may have moved work in front of the reservation, and one live tensor would pin a slab that it replaces.
    for op in sorted(trace.ops, key=lambda op: not isinstance(op.target, _buffers.Reservation)):
        if not op.views and not isinstance(op.target, CachedCasts) and any(map(_is_large, op.outputs)):
            uses = {context.uses.get(x.name, Use.WORK) for x in op.outputs if _is_large(x)}
            use = next(use for use in (Use.RESULT, Use.GRADIENT, Use.WORK) if use in uses)
            if isinstance(op.target, OpOverload):
                ops += _into_buffer(op, use, trace, spent.get(op) if use is Use.WORK else None)
                continue
            if use is not Use.WORK:
                op = op.from_bsym(target=_Making(op.target, use), sym=_renamed(op, trace))
        ops.append(op)
    return trace if ops == trace.ops else trace.derive("Use of buffers", ops)


def _spent_products(trace: Trace) -> dict[Op, Value]:
    """For each activation that is the last to read a product's memory, its input. It can write its result there."""
    storages = Storages(trace)
    last_reader = {storages.base(name): op for op in (*trace.ops, trace.end) for name in op.reads}
    spent = {}
    for product in trace.ops:
        is_product = product.target in _PRODUCTS or isinstance(product.target, CachedLinear)
        if is_product and (op := last_reader.get(product.output.name)) is not None:
            is_activation = op.target is aten.gelu.default or is_pointwise(op.target)
            match op.inputs:
                case [Value() as x] if is_activation and [x.meta] == [y.meta for y in op.outputs]:
                    spent[op] = x
    return spent


def _renamed(op: Op, trace: Trace) -> Any:
    """A line's name must stand for one target. A region's name already does."""
    return op.sym if op.sym.is_fusion else Op.call(op.target, (), None, name=trace.namer.numbered(op.sym.name)).sym


@dataclass(eq=False)
class _Making:
    """A kernel whose large tensors outlive the step's work."""

    kernel: Any
    use: Use

    def __call__(self, *args: Any) -> Any:
        return _buffers.call_for(self.use, self.kernel, args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernel, name)


def buffer(shape: list[int], strides: list[int], dtype: torch.dtype, use: str) -> Tensor:
    return _buffers.empty_strided(shape, strides, dtype, Use[use])


def copy_into(source: Tensor, *, out: Tensor) -> Tensor:
    return out.copy_(source)


def embedding_into(table: Tensor, indices: Tensor, *, out: Tensor) -> Tensor:
    torch.index_select(table, 0, indices.reshape(-1), out=out.view(-1, table.shape[1]))
    return out


def _into_buffer(op: Op, use: Use, trace: Trace, spent: Value | None) -> list[Op]:
    result = op.output
    if not isinstance(result, Value) or not result.meta.dense or op.mutates or op.keep:
        return [op]
    if any(isinstance(x, Value) and (x.meta.device.type != "cpu" or not x.meta.strided) for x in leaves(op.args)):
        return [op]
    meta = result.meta
    layout = list(meta.shape), list(meta.strides), meta.dtype, use.name
    if op.target in (aten.empty_like.default, aten.empty.memory_format):
        return [Op.call(buffer, layout, result, site=op.site)]
    target: Any
    kwargs: dict[str, Any]
    if op.is_cast or op.target is aten.clone.default:
        target, args, kwargs = copy_into, op.args[:1], {}
    elif op.target is aten.embedding.default and meta.contiguous:
        target, args, kwargs = embedding_into, op.args[:2], {}
    elif (target := _writer(op.target)) is not None:
        args, kwargs = op.args, op.kwargs
    else:
        return [op]
    out = Value(trace.namer.numbered(), meta) if spent is None else spent
    effects: dict[str, Any] = {"mutates": (out.name,), "views": {result.name: out.name}, "subsymbols": [op]}
    writing = Op.call(target, args, result, {**kwargs, "out": out}, site=op.site, **effects)
    return [Op.call(buffer, layout, out, site=op.site), writing] if spent is None else [writing]


@functools.cache
def _writer(operator: OpOverload) -> Callable[..., Any] | None:
    """The form of `operator` that takes `out=`. Only for ops whose kernels accept any layout of it."""
    is_plain = is_pointwise(operator) or operator in _WRITERS
    return out_variant(operator) if is_plain else None
