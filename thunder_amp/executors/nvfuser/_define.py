"""Hands prims to Thunder's translators, which write nvFuser's FusionDefinition."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.prims import PrimIDs
from thunder.core.proxies import FloatProxy, IntegerProxy, TensorProxy
from thunder.core.trace import TraceCtx, tracectx
from thunder.core.utils import ProxyDict
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from thunder_amp._torch.pytree import tree_map
from thunder_amp.executors.nvfuser._lower import PrimCall
from thunder_amp.executors.nvfuser._sizes import is_symbolic


def _thunders_executor() -> Any:
    return importlib.import_module("thunder.executors.nvfuserex_impl")  # importable only where nvFuser is


class _Definition:
    def __init__(self, fusion: Any) -> None:
        self.fusion = fusion
        self.thunder = _thunders_executor()
        self.proxies: dict[Any, Any] = {}  # by the id of a fake tensor, or the expression of a symbolic size
        self.values = ProxyDict()  # nvFuser's value for each proxy
        self.exposed: set[int] = set()  # the ids of those that are inputs or outputs

    def _dtype(self, dtype: torch.dtype) -> Any:
        return self.thunder.lcdtype_to_nvdtype(to_dtype(dtype))

    def _name(self, tensor: Tensor, value: Any) -> None:
        # The translators read a proxy's dtype, and take every size from their arguments.
        proxy = TensorProxy(shape=(1,) * tensor.ndim, device=to_device(tensor.device), dtype=to_dtype(tensor.dtype))
        self.proxies[id(tensor)] = proxy
        self.values[proxy] = value

    def _proxy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.proxies[id(value)]
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return self.proxies[value.node.expr] if is_symbolic(value) else value.node.pytype(value)
        return value

    def add_tensor(self, tensor: Tensor) -> None:
        contiguity, stride_order = _layout(tensor)
        shape = [-1 if is_symbolic(size) else int(size) for size in tensor.shape]
        dtype = self._dtype(tensor.dtype)
        value = self.fusion.define_tensor(shape, contiguity, dtype=dtype, stride_order=stride_order)
        self._name(tensor, value)
        self.exposed.add(id(value))

    def add_size(self, size: Any) -> None:
        kind, dtype = (IntegerProxy, torch.int64) if isinstance(size, torch.SymInt) else (FloatProxy, torch.float64)
        proxy = self.proxies[size.node.expr] = kind()
        self.values[proxy] = self.fusion.define_scalar(dtype=self._dtype(dtype))

    def add_step(self, step: PrimCall) -> None:
        args, kwargs = tree_map(self._proxy, (step.args, step.kwargs))
        if step.prim is PrimIDs.DIV:
            # Thunder multiplies by the reciprocal, which rounds twice: 41.0 / 41.0 comes out below 1.
            value = self.fusion.ops.div(*(self.thunder.getnv(arg, self.fusion, self.values) for arg in args))
        elif step.prim is PrimIDs.FULL:  # Thunder's translator takes no symbolic sizes
            shape, fill = self.thunder.getnv(args, self.fusion, self.values)
            value = self.fusion.ops.full(list(shape), fill, self._dtype(step.out.dtype))
        else:
            value = self.thunder._translation_map[step.prim](*args, **kwargs, fd=self.fusion, lc_to_nv_map=self.values)
        if value.dtype() != self._dtype(step.out.dtype):  # nvFuser's arithmetic widens, where a prim's does not
            value = self.fusion.ops.cast(value, self._dtype(step.out.dtype))
        self._name(step.out, value)

    def add_output(self, tensor: Tensor, like: Tensor) -> None:
        value = self.values[self._proxy(tensor)]
        if id(value) in self.exposed:
            value = self.fusion.ops.set(value)
        self.exposed.add(id(value))
        # Left alone, nvFuser gives an output the layout of some input. Thunder's way to prevent that, a
        # stride_order prim, would become a segment of its own and keep the rest from being one kernel.
        domain = value.get_loop_domain()
        kept = [axis for axis in domain if not axis.is_reduction()]
        ordered = (kept[dim] for dim in _outermost_first(like))
        value.set_allocation_domain([axis if axis.is_reduction() else next(ordered) for axis in domain], True)
        self.fusion.add_output(value)


def _example(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _outermost_first(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -_example(tensor.stride(dim)))


def _layout(tensor: Tensor) -> tuple[list[bool | None], Sequence[int]]:
    """nvFuser's contiguity flags, outermost first, and stride order."""
    shape, strides = tensor.shape, tensor.stride()
    flags, order = _thunders_executor().compute_contiguity(tuple(map(_example, shape)), tuple(map(_example, strides)))
    flags, inner_extent = list(flags), 1
    for rank in range(tensor.ndim):
        dim = order.index(rank)
        if flags[-1 - rank] is not None:
            # Symbolic sizes may be dense in this call only, as in x[:, :n] when n is all of it.
            flags[-1 - rank] = statically_known_true(strides[dim] == inner_extent)
            inner_extent = strides[dim] * shape[dim]
    return flags, order


def define(
    inputs: Sequence[Tensor], sizes: Sequence[Any], steps: Sequence[PrimCall], outputs: Sequence[tuple[Tensor, Tensor]]
) -> Any:
    """A FusionDefinition of the tensors and then the symbolic sizes. Each output comes with one to be laid out like."""
    fusion = _thunders_executor().FusionDefinition()
    fusion._selected_device = None  # Thunder's translators of factories read and set this
    fusion.__enter__()
    try:
        with tracectx(TraceCtx()):
            definition = _Definition(fusion)
            for tensor in inputs:
                definition.add_tensor(tensor)
            for size in sizes:
                definition.add_size(size)
            for step in steps:
                definition.add_step(step)
            for tensor, like in outputs:
                definition.add_output(tensor, like)
    finally:
        fusion.__exit__(None, None, None)  # told of an exception, it would print the traceback
    return fusion
