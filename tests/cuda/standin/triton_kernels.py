"""Values for Inductor's Triton kernels: Triton's interpreter runs the kernel's source with NumPy.

Some things are supplied here. The interpreter truncates to bfloat16 where a GPU rounds, rounds twice in a fused
multiply-add, has neither libdevice nor PTX, and reduces with a custom function one element at a time.
"""

import ast
import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from tests.cuda.standin import TRITON_VARIABLE, values
from thunder_amp._torch import inductor

if importlib.util.find_spec("triton") is not None:
    import triton
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime import JITFunction, interpreter

# The functions of libdevice, and instructions of PTX, that torch names otherwise.
_IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "nearbyint": torch.round,
    "llrint": lambda x: x.round().long(),
    "finitef": torch.isfinite,
    "isfinited": torch.isfinite,
    "mul_rn": torch.mul,
    "rcp": torch.reciprocal,
    "fma": lambda a, b, c: (a.double() * b + c).to(c.dtype),
}


def _block(data: np.ndarray, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            operands = [torch.tensor(interpreter.interpreter_semantic.to_tensor(x).handle.data) for x in args]
            result = (_IN_TORCH.get(name) or getattr(torch, name))(*operands)
            kind = "int1" if result.dtype is torch.bool else str(result.dtype).removeprefix("torch.")
            return _block(result.numpy(), getattr(tl, kind))

        return call


def _one_instruction(asm: str, constraints: str, operands: list[Any], **_: Any) -> Any:
    return getattr(_Libdevice(), asm.partition(".")[0])(*operands)


def _cast(_: Any, source: Any, target: Any) -> Any:
    """The interpreter holds a bfloat16 as its bits."""
    data, target = source.data, target.scalar
    if source.dtype.scalar == tl.bfloat16:
        data = (data.astype(np.uint32) << 16).view(np.float32)
    if target == tl.bfloat16:
        return interpreter.TensorHandle(torch.tensor(data).bfloat16().view(torch.uint16).numpy(), target)
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target)), target)


def _reduce_by_halves(reduction: Any, blocks: Any) -> list[Any]:
    """A block's sizes are powers of two."""
    blocks, axis = reduction.unravel(blocks, reduction.axis)
    while blocks[0].handle.data.shape[axis] > 1:
        halves = [[_block(half, x.dtype) for half in np.split(x.handle.data, 2, axis)] for x in blocks]
        combined = reduction.combine_fn(*(x for x, _ in halves), *(x for _, x in halves))
        blocks = combined if isinstance(combined, tuple) else (combined,)
    return [
        reduction.to_tensor(x.handle.data if reduction.keep_dims else x.handle.data.squeeze(axis), x.dtype)
        for x in blocks
    ]


@functools.cache
def _as_python(source: str) -> Callable[..., None]:
    """From its text, which is all that a kernel from Inductor's cache has kept."""
    tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(ast.parse(source)))
    scope = {"triton": triton, "tl": tl, "core": tl.core, "tl_math": tl.math, "triton_helpers": triton_helpers}
    scope |= {"libdevice": _Libdevice(), "interpreter_semantic": interpreter.interpreter_semantic}
    exec(compile(tree, "<a Triton kernel>", "exec"), scope)
    return scope[tree.body[0].name]


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return interpreter.InterpretedFunction(helper.fn).rewrite()(*args, **kwargs)


def _as_argument(value: Any, kind: str) -> Any:
    """A launcher takes an address for a tensor too."""
    if isinstance(value, int) and kind.startswith("*"):
        pointer = tl.str_to_ty(kind, None)
        return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=np.uint64), pointer), pointer)
    return interpreter._implicit_cvt(value)


def _interpret(kernel: Any, config: Any, args: tuple[Any, ...]) -> None:
    args, grid = kernel._interpret_args_grid(args, config)
    fn, builder = _as_python(kernel.fn.src), interpreter.interpreter_builder
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(JITFunction, "__call__", _call_helper),
            mock.patch.object(interpreter.InterpreterBuilder, "cast_impl", _cast),
            mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
            mock.patch.object(triton_helpers, "libdevice", _Libdevice()),
        ):
            stack.enter_context(patch)
        stack.callback(interpreter._patch_lang(fn).restore)
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda x: x.handle.data.item()))
        stack.enter_context(mock.patch.object(tl, "inline_asm_elementwise", _one_instruction))
        stack.enter_context(mock.patch.object(tl, "fma", _Libdevice().fma))
        stack.enter_context(np.errstate(all="ignore"))
        # The stand-in's device memory is host memory, so the kernel gets the tensors' own addresses.
        args = tuple(map(_as_argument, args, kernel.triton_meta["signature"].values()))
        sizes = {name: size for name, size in config.kwargs.items() if name in kernel.fn.arg_names}
        builder.set_grid_dim(*grid)
        for index in np.ndindex(*grid):
            builder.set_grid_idx(*index)
            fn(*args, **sizes)


@contextmanager
def interpreted() -> Iterator[None]:
    if importlib.util.find_spec("triton") is None:
        yield
        return
    precompile, launch, lock = CachingAutotuner.precompile, CachingAutotuner.run, threading.RLock()
    real_launcher = inductor.tuned_launcher

    def is_launched() -> bool:
        """Triton's compiler takes seconds for a kernel, and the interpreter does not need it."""
        return not values.are_computed() or bool(os.environ.get(TRITON_VARIABLE))

    def precompile_if_launched(kernel: Any, *args: Any, **options: Any) -> None:
        if is_launched():
            with lock:  # the interpreter patches Triton's language while it runs
                precompile(kernel, *args, **options)

    def interpret_if_wanted(kernel: Any, args: tuple[Any, ...]) -> None:
        if values.are_computed():
            built = kernel.launchers or kernel.compile_results  # one from Inductor's cache has only the latter
            with torch._C._DisableAutocast():
                _interpret(kernel, built[0].config if built else kernel.configs[0], args)

    def run(kernel: Any, *args: Any, **options: Any) -> None:
        with lock:
            if is_launched():
                launch(kernel, *args, **options)
            interpret_if_wanted(kernel, args)

    def tuned_launcher(kernel: Any) -> Callable[..., None] | None:
        """Direct launches get their values too, also from a kernel that has only been interpreted so far."""
        if is_launched() and real_launcher(kernel) is None:
            return None

        def launcher(*args: Any) -> None:
            with lock:
                if is_launched() and (real := real_launcher(kernel)) is not None:
                    real(*args)
                elif is_launched():  # untuned, since tuning needs tensors
                    if not kernel.launchers:
                        kernel.precompile()
                    kernel.launchers[0](*args)
                interpret_if_wanted(kernel, args[:-1])

        return launcher

    with mock.patch.multiple(CachingAutotuner, precompile=precompile_if_launched, run=run):
        with mock.patch.object(inductor, "tuned_launcher", tuned_launcher):
            yield
