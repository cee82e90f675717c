"""Inductor as a fusion backend: C++ kernels on the CPU, Triton kernels on CUDA."""

import functools
import math
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from thunder_amp import _cpu
from thunder_amp._fusion import Kernel, in_thread, is_store_empty
from thunder_amp._ir import leaves
from thunder_amp._patches import versions
from thunder_amp._torch import inductor
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.graphs import record_graph
from thunder_amp.executors.inductor import _files, _support
from thunder_amp.executors.inductor._composites import COMPOSITES
from thunder_amp.executors.inductor._lowerings import lowered
from thunder_amp.executors.inductor._triton import TritonKernel

_SETTINGS = {
    "emulate_precision_casts": True,  # round wherever eager rounds
    "size_asserts": False,  # regions check their inputs themselves
    "comprehensive_padding": False,
}
# Inductor gives a sum over the batch two kernels, to fill the GPU. Up to these sizes it needs only one: the tensor
# lies in the L2 cache, and about 128 blocks go through it in 16 steps.
_SMALL_TENSOR, _SHORT_SUM = 1 << 20, 1 << 10
# Inductor gives these for choices that were ours, so the user can do nothing about them.
_CUDA_WARNINGS = r"\s*(CUDA libdevice not found|CUDA_HOME not set|Online softmax is disabled)"


@functools.cache
def _missing_tool(device_type: str) -> str | None:
    if device_type not in ("cpu", "cuda"):
        return f"Inductor does not serve {device_type} tensors"
    if device_type == "cuda" and not inductor.has_triton():
        return "Inductor needs Triton, which is not installed or does not support this GPU"
    if device_type == "cpu" and not inductor.has_cpp_compiler():
        return "Inductor needs a C++ compiler and found none. Install g++ or clang++, or name one in $CXX"
    return None


class Inductor:
    name = "inductor"
    prefix = "Inductor"
    passes = _cpu.PASSES

    def unavailable(self, device_type: str) -> str | None:
        return _missing_tool(device_type)

    def is_broken(self) -> bool:
        return False

    def serves(self, device_type: str) -> bool:
        return device_type in ("cpu", "cuda")

    def supports(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return _support.supports(op, args, kwargs)

    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> "Kernel | Future[_files.Files]":
        expected = [node.meta["val"] for node in graph.graph.output_node().all_input_nodes]
        # Loading its patterns takes seconds. Only CUDA has one that regions can use: the softmax in one pass.
        with inductor.settings({**_SETTINGS, "pattern_matcher": expected[0].is_cuda}):
            with expected[0].fake_mode:
                table = {**inductor.decompositions(), **COMPOSITES}
                decomposed = record_graph(_with_dtypes(graph, expected), inputs, table)
            if not expected[0].is_cpu:
                return _triton_kernel(decomposed, inputs, expected)
            largest = _largest_bytes(decomposed)
            probe_the_compiler = inductor.vector_probe()
            probe_the_compiler()
            with inductor.editing_cpp(_cpu.with_quick_rounding), inductor.cpp_left_unbuilt():
                generated = inductor.compile_graph(decomposed, inputs, expected)
        return _files.build(generated.source_code, generated.constants or {}, largest)

    def is_portable(self, device_type: str) -> bool:
        return device_type == "cpu"

    def load(self, files: _files.Files) -> Kernel:
        return files.load()

    def warm_up(self) -> None:
        if is_store_empty() and self.unavailable("cpu") is None:
            in_thread(inductor.vector_probe())


def _triton_kernel(graph: torch.fx.GraphModule, inputs: Sequence[Any], expected: Sequence[torch.Tensor]) -> Kernel:
    splits = {"split_reductions": False} if _has_only_small_sums(graph) else {}
    with inductor.settings(versions.EXACT_TRITON | splits), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _CUDA_WARNINGS)
        return TritonKernel(inductor.compile_graph(graph, inputs, expected), inputs, expected[0].device)


def _largest_bytes(graph: torch.fx.GraphModule) -> float:
    """Of a tensor that the kernel may make."""
    values = (node.meta.get("val") for node in graph.graph.nodes if node.op != "placeholder")
    sizes = [value.numel() * value.element_size() for value in values if isinstance(value, torch.Tensor)]
    return max((size if type(size) is int else math.inf for size in sizes), default=0)


def _has_only_small_sums(graph: torch.fx.GraphModule) -> bool:
    """Whether all its tensors are small, at sizes that do not vary, and no op shrinks one by much."""
    for node in graph.graph.nodes:
        sizes = [x.numel() for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        if any(type(size) is not int or size > _SMALL_TENSOR for size in sizes):
            return False
        sources = [x.meta.get("val") for x in node.all_input_nodes]
        if any(isinstance(x, torch.Tensor) and x.numel() > _SHORT_SUM * size for x in sources for size in sizes):
            return False
    return True


def _with_dtypes(graph: torch.fx.GraphModule, expected: Sequence[torch.Tensor]) -> Any:
    """A decomposition may choose another dtype for a result than the op itself."""

    def conform(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return result.to(like.dtype)

    return lambda *args: tuple(map(conform, lowered(graph)(*args), expected))
