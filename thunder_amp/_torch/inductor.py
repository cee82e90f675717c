"""Inductor's compiler for one graph, and its tools."""

import contextlib
import functools
import importlib
import inspect
import os
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any
from unittest import mock

import torch

from thunder_amp._torch.cuda import static_launch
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


def current_settings() -> dict[str, Any]:
    """Those that have a say in what it generates."""
    from torch._inductor import config

    return config.save_config_portable()


def adopt_settings(values: dict[str, Any]) -> None:
    from torch._inductor import config

    now = current_settings()
    config.load_config({name: value for name, value in values.items() if now.get(name) != value})


def caches() -> bool:
    """Whether what it generates may be kept for later, under a key that `current_settings` is a part of."""
    from torch._inductor import config

    has_own_passes = config.post_grad_custom_pre_pass or config.post_grad_custom_post_pass
    return bool(config.fx_graph_cache and not config.force_disable_caches and not has_own_passes)


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def compile_threads() -> int:
    """The number of cores, unless the user has set another."""
    from torch._inductor import config

    return config.compile_threads or config.decide_compile_threads()


def decompositions() -> dict[Any, Callable[..., Any]]:
    import torch._inductor.lowering  # noqa: F401  max pooling's decomposition uses it without importing it
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def generated_ops() -> set[str]:
    """Those that it writes code for, rather than call torch's kernel."""
    from torch._inductor import lowering

    ops = [*decompositions(), *(op for op in lowering.lowerings if op not in lowering.fallbacks)]
    return {str(op) for op in ops if isinstance(op, OpOverload)}


def define_ops_for(code: str) -> None:
    """Its generated `code` may call operators that exist only once its lowerings are imported, which is slow."""
    if "torch.ops.inductor" in code or "torch.ops.prims" in code:
        importlib.import_module("torch._inductor.lowering")


def fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    from torch._inductor.inductor_prims import fma

    result: torch.Tensor = fma(a, b, c)
    return result


def stored(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Inside a graph: the same values, written to memory rather than worked out again for each reader."""
    from torch._inductor.inductor_prims import force_stride_order

    result: torch.Tensor = force_stride_order(tensor, strides)
    return result


@functools.cache
def _empty_graph() -> torch.fx.GraphModule:
    return torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], expected: Sequence[torch.Tensor]) -> Any:
    """Its `current_callable` takes a list of the inputs, and returns results with the strides of `expected`.

    That is the function `call` of the module that `source_code` and `constants` make.
    """
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.loop_body import InterpreterShim
    from torch._inductor.virtualized import V

    fake_mode = expected[0].fake_mode  # type: ignore[attr-defined]
    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(expected)))
    output.meta["original_output_strides"] = [x.stride() for x in expected]
    # Inductor would make this placeholder with FX's tracer, during which `torch.compile` raises in every thread.
    placeholder = mock.patch.object(InterpreterShim, "_dummy_gm", staticmethod(_empty_graph))
    # The code depends on the width of the CPU's vectors, which Inductor's key leaves out. Another CPU's gives garbage.
    tag = torch.compiler.config.cache_key_tag + torch.backends.cpu.get_cpu_capability()
    key = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    with V.set_fake_mode(fake_mode), tracing_context(TracingContext(fake_mode)), placeholder, key:
        return compile_fx_inner(graph, list(inputs))


def names_in_wrapper(generated: Any) -> dict[str, Any]:
    """The globals of that function `call`, its kernels among them. Empty if it is wrapped in an unknown way."""
    call = generated.current_callable
    if getattr(call, "__qualname__", "").startswith("align_inputs_from_check_idxs."):
        call = inspect.getclosurevars(call).nonlocals.get("model")
    return call.__globals__ if getattr(call, "__name__", None) == "call" else {}


def tuned_launcher(kernel: Any) -> Callable[..., None] | None:
    """What `kernel.run(*args, stream=stream)` comes down to. It takes the stream last, and addresses for tensors.

    None before the first run, and for a kernel that needs more than its arguments or is being debugged.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    if type(kernel) is not CachingAutotuner or len(kernel.launchers) != 1:
        return None
    if kernel.triton_interpret or kernel.dump_launch_params or getattr(kernel, "_plugins", None):
        return None
    if not getattr(kernel.launchers[0], "_is_static", False) or kernel.inductor_meta.get("host_tma_descriptor_args"):
        return None
    return getattr(kernel, "_cached_launcher", None) or _with_quick_runner(kernel.launchers[0])


def _with_quick_runner(launcher: Any) -> Any:
    """A launcher works out the grid and calls a runner. In torch 2.10 that one imports and checks at each launch."""
    loaded = launcher.__globals__["runner"].__self__
    if type(loaded).__module__ != "torch._inductor.runtime.static_cuda_launcher" or torch.version.hip:
        return launcher
    launch = static_launch()
    scratch = (None,) * (loaded.has_global_scratch + loaded.has_profile_scratch)  # parameters that it never uses
    kinds = loaded.arg_tys + "O" * len(scratch)

    def runner(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        launch(loaded.function, x, y, z, loaded.num_warps, loaded.shared, kinds, args + scratch, stream)

    return types.FunctionType(launcher.__code__, {**launcher.__globals__, "runner": runner})


is_profiling = torch._C._autograd._profiler_enabled  # then `run` names each launch for the profile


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


@contextlib.contextmanager
def cpp_left_unbuilt() -> Iterator[None]:
    """Graphs that this thread compiles do not build their C++.

    Inductor keeps their modules, and might give one to `torch.compile`. It would build its kernels when they run.
    """
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    stock, thread = AsyncCompile.cpp_pybinding, threading.get_ident()

    def cpp_pybinding(self: Any, argtypes: list[str], source: str) -> Any:
        if threading.get_ident() != thread:
            return stock(self, argtypes, source)
        kernel = functools.cache(lambda: CppPythonBindingsCodeCache.load_pybinding(argtypes, source))
        return lambda *args: kernel()(*args)

    with mock.patch.object(AsyncCompile, "cpp_pybinding", cpp_pybinding):
        yield


_probing = threading.Lock()


def _after_fork() -> None:
    global _probing
    _probing = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def vector_probe() -> Callable[[], None]:
    """A function that has Inductor find out which vector instructions the compiler takes, once in a process.

    With an empty cache that takes seconds. Any thread may call it: the imports, which go in circles, are done here.
    """
    importlib.import_module("torch._inductor.codecache")
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    def probe() -> None:
        with _probing:  # it changes its flags while it tries them
            pick_vec_isa()

    return probe


def build_library(source: str, flags: Sequence[str]) -> str:
    """The path of the shared library."""
    from torch._inductor.codecache import CppCodeCache

    return str(CppCodeCache.load_async(source, "cpu", extra_flags=tuple(flags))()._name)


def build_kernels(kernels: Sequence[tuple[Sequence[str], str]]) -> list[tuple[str, str]]:
    """Inductor's kernels, each given by its argument types and its source, as modules in one file.

    For each the path and the module's name. Most of the compiler's time for one kernel goes into what all share.
    """
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Cache

    names = [Cache.entry_function + (str(index) if index else "") for index in range(len(kernels))]
    parts = []
    for name, (argtypes, source) in zip(names, kernels, strict=True):
        arguments = ", ".join(f"parse_arg<{x.replace('const ', '')}>(args, {n})" for n, x in enumerate(argtypes))
        call = Cache.call_entry_function.format(arguments)
        bindings = Cache.suffix_template.format(
            arg_len=len(argtypes), call_entry_func=call, entry_func=name, extra_parse_arg=""
        )
        parts.append(f"namespace of_{name} {{\n#define kernel {name}\n{source}{bindings}\n#undef kernel\n}}")
    # Each header is read outside the namespaces first, and is empty after that.
    includes = dict.fromkeys(re.findall(r"^#include <.*>", "\n".join(parts), re.MULTILINE))
    path = Cache.load_async("\n".join(["#define PY_SSIZE_T_CLEAN", *includes, *parts]), "cpu")().__file__
    return [(path, name) for name in names]


def load_kernel(path: str, name: str) -> Callable[..., None]:
    """One of those, without the seconds that importing Inductor takes."""
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    loader = ExtensionFileLoader(f"{os.path.basename(path).partition('.')[0]}.{name}", path)
    kernel: Callable[..., None] = getattr(loader.create_module(ModuleSpec(loader.name, loader, origin=path)), name)
    return kernel
