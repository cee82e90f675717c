"""Inductor as a fusion backend: C++ kernels on the CPU, Triton kernels on CUDA."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from thunder_amp._ir import leaves
from thunder_amp.executors._backend import Kernel
from thunder_amp.executors._cpu_kernels import LEAST_WORK, has_native_products
from thunder_amp.executors._fusible import FUSIBLE

aten = torch.ops.aten

# Eager raises when these divide an integer by zero; a kernel would crash.
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
_LAYER_NORM = {aten.native_layer_norm, aten.native_layer_norm_backward}
_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}

PRODUCTS = (aten.mm.default, aten.addmm.default)
_MOST_ROWS = 4

_SETTINGS = {
    "emulate_precision_casts": True,  # round wherever eager rounds
    "size_asserts": False,  # regions check their inputs themselves
    "comprehensive_padding": False,
    "pattern_matcher": False,  # its patterns are for matrix products, and loading them takes seconds
}


@functools.cache
def _missing_tool(device_type: str) -> str | None:
    if device_type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Inductor needs Triton, which is not installed or does not support this GPU"
    if device_type != "cpu":
        return f"Inductor does not serve {device_type} tensors"
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except Exception:
        return "Inductor needs a C++ compiler and found none. Install g++ or clang++, or name one in $CXX"
    return None


def _is_faster_generated(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A few rows times a weight, as in decoding. A plain loop reads a large one as fast as memory gives it, and is
    done with a small one before a library call has begun."""
    if a.device.type != "cpu" or a.dtype not in (torch.bfloat16, torch.float16):
        return False
    is_small = len(a) * b.numel() < LEAST_WORK
    return len(a) <= _MOST_ROWS and b.stride(0) == 1 and (is_small or not has_native_products(a.dtype))


def _product_as_sums(*operands: torch.Tensor) -> torch.Tensor:
    from torch._inductor.inductor_prims import force_stride_order

    *bias, a, b = operands
    rows = force_stride_order(a.float(), (a.shape[1], 1))  # stored, or it would be worked out again for each column
    total = (rows.unsqueeze(1) * b.t().float()).sum(-1)
    return (total + bias[0].float() if bias else total).to(a.dtype)


class Inductor:
    name = "inductor"
    prefix = "Inductor"

    def unavailable(self, device_type: str) -> str | None:
        return _missing_tool(device_type)

    def supports(self, op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        from torch._inductor import decomposition, lowering

        dtypes = {x.dtype for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        named = {x for x in leaves((args, kwargs)) if isinstance(x, torch.dtype)}
        if (
            not (dtypes | named) <= _DTYPES
            or op is aten.view.dtype
            or any(isinstance(x, complex) for x in leaves(args))
        ):
            return False
        if op.overloadpacket in _DIVISIONS and not any(dtype.is_floating_point for dtype in dtypes):
            return False
        if op.overloadpacket in _LAYER_NORM and args[0].is_cpu and len(dtypes) > 1:
            return False  # the decomposition rounds the statistics to the input's dtype, and torch's kernel does not
        if op in PRODUCTS:
            return not kwargs and len(dtypes) == 1 and _is_faster_generated(*args[-2:])
        if op.overloadpacket in FUSIBLE:
            return True
        generated = op in decomposition.select_decomp_table() or (
            op in lowering.lowerings and op not in lowering.fallbacks
        )
        return torch.Tag.pointwise in op.tags and generated

    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Kernel:
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.virtualized import V

        expected = [node.meta["val"] for node in graph.graph.output_node().all_input_nodes]
        fake_mode = expected[0].fake_mode
        with config.patch(_SETTINGS):
            with fake_mode:
                table = {**select_decomp_table(), **dict.fromkeys(PRODUCTS, _product_as_sums)}
                decomposed = make_fx(_with_dtypes(graph, expected), decomposition_table=table)(*inputs)
            output = decomposed.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(expected)))
            output.meta["original_output_strides"] = [x.stride() for x in expected]
            with V.set_fake_mode(fake_mode), torch._guards.tracing(torch._guards.TracingContext(fake_mode)):
                boxed = compile_fx_inner(decomposed, list(inputs)).current_callable  # type: ignore[attr-defined]
        return lambda *args: boxed(list(args))


def _with_dtypes(graph: torch.fx.GraphModule, expected: Sequence[torch.Tensor]) -> Any:
    """A decomposition may choose another dtype for a result than the op itself."""

    def conform(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return result.to(like.dtype)

    return lambda *args: tuple(map(conform, graph(*args), expected))
