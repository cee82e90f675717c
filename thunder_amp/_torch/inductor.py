"""Inductor's compiler for one graph, and its tools."""

import contextlib
import ctypes
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.tracing import TracingContext, tracing_context


def has_triton() -> bool:
    from torch.utils._triton import has_triton

    return has_triton()


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except Exception:
        return False
    return True


def settings(values: dict[str, Any]) -> Any:
    from torch._inductor import config

    return config.patch(values)


def decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def generates(op: OpOverload) -> bool:
    """Whether it writes code for the op, rather than call torch's kernel."""
    from torch._inductor import lowering

    return op in decompositions() or (op in lowering.lowerings and op not in lowering.fallbacks)


def fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    from torch._inductor.inductor_prims import fma

    result: torch.Tensor = fma(a, b, c)
    return result


def stored(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Inside a graph: the same values, written to memory rather than worked out again for each reader."""
    from torch._inductor.inductor_prims import force_stride_order

    result: torch.Tensor = force_stride_order(tensor, strides)
    return result


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], expected: Sequence[torch.Tensor]) -> Any:
    """A function that takes a list of the inputs. Its results have the strides of `expected`."""
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V

    fake_mode = expected[0].fake_mode  # type: ignore[attr-defined]
    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(expected)))
    output.meta["original_output_strides"] = [x.stride() for x in expected]
    with V.set_fake_mode(fake_mode), tracing_context(TracingContext(fake_mode)):
        return compile_fx_inner(graph, list(inputs)).current_callable  # type: ignore[attr-defined]


@contextlib.contextmanager
def editing_cpp(edit: Callable[[str], str]) -> Iterator[None]:
    """The C++ that Inductor writes in this thread goes through `edit`, which must not change what it computes."""
    from torch._inductor.codegen.cpp import KernelGroup

    stock, thread = KernelGroup.codegen_group, threading.get_ident()

    def codegen_group(*args: Any, **kwargs: Any) -> str:
        source: str = stock(*args, **kwargs)
        return edit(source) if threading.get_ident() == thread else source

    with mock.patch.object(KernelGroup, "codegen_group", codegen_group):
        yield


def with_cpu_allocator(compiled: Any, empty_strided: Callable[..., torch.Tensor]) -> Any:
    """A copy of what `compile_graph` gave that makes its CPU tensors with `empty_strided(shape, strides, dtype)`."""
    function = getattr(compiled, "__func__", compiled)
    copy = types.FunctionType(
        function.__code__, {**function.__globals__, "empty_strided_cpu": empty_strided}, closure=function.__closure__
    )
    return copy if function is compiled else types.MethodType(copy, compiled.__self__)


def build_library(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    from torch._inductor.codecache import CppCodeCache

    library: ctypes.CDLL = CppCodeCache.load_async(source, "cpu", extra_flags=tuple(flags))()
    return library
