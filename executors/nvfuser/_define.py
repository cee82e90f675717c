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
from torch.utils._pytree import tree_map

from thunder_amp.executors.nvfuser._lower import Step


def thunders_executor() -> Any:
    return importlib.import_module("thunder.executors.nvfuserex_impl")  # importable only where nvFuser is


class _Definition:
    def __init__(self, fusion: Any) -> None:
        self.fusion = fusion
        self.thunder = thunders_executor()
        self.proxies: dict[Any, Any] = {}  # by the id of a fake tensor, or the expression of a symbolic size
        self.values = ProxyDict()  # nvFuser's value for each proxy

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

    def add_tensor(self, tensor: Tensor, layout: tuple[Any, Any]) -> None:
        contiguity, stride_order = layout
        shape = [-1 if is_symbolic(size) else int(size) for size in tensor.shape]
        dtype = self._dtype(tensor.dtype)
        self._name(tensor, self.fusion.define_tensor(shape, contiguity, dtype=dtype, stride_order=stride_order))

    def add_size(self, expression: Any) -> None:
        kind, dtype = (IntegerProxy, torch.int64) if expression.is_integer else (FloatProxy, torch.float64)
        proxy = self.proxies[expression] = kind()
        self.values[proxy] = self.fusion.define_scalar(dtype=self._dtype(dtype))

    def add_step(self, step: Step) -> None:
        args, kwargs = tree_map(self._proxy, (step.args, step.kwargs))
        if step.prim is PrimIDs.DIV:
            # Thunder multiplies by the reciprocal, which rounds twice: 41.0 / 41.0 comes out below 1.
            value = self.fusion.ops.div(*(self.thunder.getnv(arg, self.fusion, self.values) for arg in args))
        else:
            value = self.thunder._translation_map[step.prim](*args, **kwargs, fd=self.fusion, lc_to_nv_map=self.values)
        if value.dtype() != self._dtype(step.out.dtype):  # nvFuser's arithmetic widens, where a prim's does not
            value = self.fusion.ops.cast(value, self._dtype(step.out.dtype))
        self._name(step.out, value)

    def add_output(self, tensor: Tensor, stride_order: Sequence[int]) -> None:
        # Left alone, nvFuser gives an output the layout of some input.
        value = self.values[self._proxy(tensor)]
        self.fusion.add_output(
            self.fusion.ops.stride_order(value, stride_order) if stride_order else self.fusion.ops.set(value)
        )


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt | torch.SymFloat) and not size.node.expr.is_number


def define(
    inputs: Sequence[tuple[Tensor, tuple[Any, Any]]],
    sizes: Sequence[Any],
    steps: Sequence[Step],
    outputs: Sequence[tuple[Tensor, Sequence[int]]],
) -> Any:
    """A FusionDefinition that takes the tensors, each in the given layout, and then the values of `sizes`."""
    fusion = thunders_executor().FusionDefinition()
    fusion._selected_device = None  # Thunder's translators of factories read and set this
    fusion.__enter__()
    try:
        with tracectx(TraceCtx()):
            definition = _Definition(fusion)
            for tensor, layout in inputs:
                definition.add_tensor(tensor, layout)
            for expression in sizes:
                definition.add_size(expression)
            for step in steps:
                definition.add_step(step)
            for tensor, stride_order in outputs:
                definition.add_output(tensor, stride_order)
    finally:
        fusion.__exit__(None, None, None)  # told of an exception, it would print the traceback
    return fusion
