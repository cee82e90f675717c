"""Inductor as a fusion backend: C++ kernels on the CPU, Triton kernels on CUDA."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._fusion.backend import Kernel
from thunder_amp._fusion.fusible import PRODUCTS
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.graphs import record_graph
from thunder_amp._torch.tracing import TracingContext, tracing_context
from thunder_amp.executors.inductor import _support
from thunder_amp.executors.inductor._lowerings import lowered

aten = torch.ops.aten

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

    def is_broken(self) -> bool:
        return False

    def serves(self, device_type: str) -> bool:
        return device_type in ("cpu", "cuda")

    def supports(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return _support.supports(op, args, kwargs)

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
                decomposed = record_graph(_with_dtypes(graph, expected), inputs, table)
            output = decomposed.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(expected)))
            output.meta["original_output_strides"] = [x.stride() for x in expected]
            with V.set_fake_mode(fake_mode), tracing_context(TracingContext(fake_mode)):
                boxed = compile_fx_inner(decomposed, list(inputs)).current_callable  # type: ignore[attr-defined]
        return lambda *args: boxed(list(args))


def _with_dtypes(graph: torch.fx.GraphModule, expected: Sequence[torch.Tensor]) -> Any:
    """A decomposition may choose another dtype for a result than the op itself."""

    def conform(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return result.to(like.dtype)

    return lambda *args: tuple(map(conform, lowered(graph)(*args), expected))
