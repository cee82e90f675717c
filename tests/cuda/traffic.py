"""Counts the bytes that kernels read and write, on a GPU or under the stand-in.

A kernel is charged for each tensor that it reads and each that it writes, once for every element, whoever generated it.
Caches and a kernel's own scratch memory are left out. A gather is charged for what it picks, and not for its table.
"""

import importlib.util
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from tests.cuda import standin
from tests.cuda.standin import values
from thunder_amp._torch import inductor

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}
_OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_", "bernoulli_", "index_copy_"}
_GATHERS = {"index_select", "gather", "index"}
_SCATTERS = {"index_add_", "index_put_", "_index_put_impl_", "index_copy_", "scatter_add_"}


class Kernel(NamedTuple):
    kind: str  # "product", "attention" or "other"
    name: str
    bytes: int


def _elements(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def _bytes(tree: Any) -> int:
    return sum(_elements(x) * x.itemsize for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_cuda)


def _aten_bytes(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name = op.overloadpacket.__name__
    read = [*args, *(kwargs.get(x.name) for x in op._schema.arguments if not x.is_out)]
    written = args[0] if result is None and op._schema.is_mutable else result
    if name in _SCATTERS:
        rows = max(map(_bytes, tree_leaves(read[1:])))
        return _bytes(read[1:]) + rows * (1 if name in _OVERWRITE else 2)
    if name in _OVERWRITE:
        del read[0]
    elif name in _GATHERS:
        read[0] = written
    elif name == "nll_loss_forward":
        return _bytes((read[1:], written)) + read[1].numel() * read[0].itemsize
    elif name == "nll_loss_backward":  # takes only its shape from the log-probabilities
        del read[1]
    return _bytes((read, written))


@contextmanager
def _torchs_kernels(kernels: list[Kernel]) -> Iterator[None]:
    """In the dispatcher, since compilers stand back under a dispatch mode."""

    def counted(op: OpOverload) -> Callable[..., Any]:
        stock, name = torch.library.get_kernel(op, "CUDA"), op.overloadpacket.__name__
        kind = "product" if name in _PRODUCTS else "attention" if "attention" in name else "other"

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            start = len(kernels)
            pairs = zip(op._schema.arguments, args, strict=False)
            args = tuple(torch.tensor(x, device="cpu") if values.is_unwrapped(a, x) else x for a, x in pairs)
            result = stock.call_boxed(keys, *args, **kwargs)
            # An operator may leave its work, or a part of it, to others. Those have been counted.
            own = _aten_bytes(op, args, kwargs, result) - sum(x.bytes for x in kernels[start:] if x.kind == kind)
            if own > 0:
                kernels.append(Kernel(kind, name, own))
            return result

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding a kernel
            for op in values.launching_operators():
                library.impl(op, counted(op), "CUDA", with_keyset=True)
        yield


def _triton_bytes(source: str, arguments: dict[str, Any]) -> int:
    """A kernel gets a whole buffer even for a slice of it, but each load or store has one element for each index."""
    sizes = [size for name, size in arguments.items() if re.fullmatch(r"(x|y|z|r\d_)numel", name)]
    indices = math.prod(sizes) if sizes else math.inf
    total = 0
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor):
            accesses = re.findall(rf"tl\.(load|store|atomic_add)\({name}\b", source)
            # Reading back its own result is like reading an input twice.
            reads = sum(access != "store" for access in accesses) if accesses[:1] != ["store"] else 0
            writes = sum(access != "load" for access in accesses)
            total += (
                sum(min(_elements(tensor), places * indices) for places in (reads, writes) if places) * tensor.itemsize
            )
    return total


@contextmanager
def _tritons_kernels(kernels: list[Kernel]) -> Iterator[None]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    launch = CachingAutotuner.run

    def run(kernel: Any, *args: Any, **options: Any) -> None:
        arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
        kernels.append(Kernel("other", kernel.inductor_meta["kernel_name"], _triton_bytes(kernel.fn.src, arguments)))
        if not standin.is_active():
            launch(kernel, *args, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(CachingAutotuner, "run", run))
        stack.enter_context(mock.patch.object(inductor, "tuned_launcher", lambda _: None))  # all launches come here
        if standin.is_active():  # Triton's compiler takes seconds for a kernel that would never run
            stack.enter_context(mock.patch.object(CachingAutotuner, "precompile", lambda *_, **__: None))
        yield


_SEGMENT = re.compile(r"^g\{\((\w+)\)\ngroup id: \d+\ninputs:\n((?:  .*\n)*)outputs:\n((?:  .*\n)*)", re.MULTILINE)
_ITEM_BYTES = {"bool": 1, "__bfloat": 2, "__half": 2, "float": 4, "int": 4, "double": 8, "int64_t": 8}
_IN_EXTENTS = {"ceilDiv": lambda a, b: -(-a // b), "fmax": max, "fmin": min}


def _axes(line: str) -> list[tuple[str, str]]:
    """The kinds and extents in a tensor as nvFuser prints it: `T2_g_float[rS4{64}, iS5{i0}]`."""
    return re.findall(r"\b(\w)S\d+\{(.*?)\}", line)


def _segments(dump: str, inputs: Sequence[Any]) -> Iterator[Kernel]:
    sizes: dict[str, Any] = dict(_IN_EXTENTS)
    for line, x in zip(dump.partition("Inputs:\n")[2].splitlines(), inputs, strict=False):
        if isinstance(x, Tensor):
            sizes.update(zip((extent for _, extent in _axes(line)), x.shape, strict=True))
        else:
            sizes[re.findall(r"\w+", line)[0]] = x
    for scheduler, read, written in _SEGMENT.findall(dump):
        tensors = re.findall(r"^  T\d+_[gl]_(\w+)(.*)", read + written, re.MULTILINE)
        moved = sum(
            _ITEM_BYTES[dtype] * math.prod(int(eval(extent, sizes)) for kind, extent in _axes(axes) if kind == "i")
            for dtype, axes in tensors
        )
        if scheduler not in ("expr_eval", "no_op"):  # views, or torch's own kernels
            yield Kernel("other", f"nvfuser_{scheduler}", moved)


@contextmanager
def _nvfusers_kernels(kernels: list[Kernel]) -> Iterator[None]:
    """Each segment of a fusion is a kernel, and what passes between them goes through memory."""
    from nvfuser_direct import FusionExecutorCache

    launch = FusionExecutorCache.execute

    def execute(fusion: Any, inputs: Any, **options: Any) -> Any:
        outputs = launch(fusion, inputs, **options)
        if _SEGMENT.search(dump := fusion.get_scheduled_ir(inputs)):
            kernels.extend(_segments(dump, inputs))
        else:
            kernels.append(Kernel("other", "nvfuser", _bytes((inputs, outputs))))
        return outputs

    with mock.patch.object(FusionExecutorCache, "execute", execute):
        yield


def count(step: Callable[[], Any]) -> list[Kernel]:
    """The kernels of `step()` once it is compiled. Under the stand-in, the tensors that it computes have no values."""
    kernels: list[Kernel] = []
    with ExitStack() as stack:
        if standin.is_active():
            stack.enter_context(values.computed(False))
        if importlib.util.find_spec("triton"):
            stack.enter_context(_tritons_kernels(kernels))
        if importlib.util.find_spec("nvfuser_direct"):  # before the first step, in which a region binds its launch
            stack.enter_context(_nvfusers_kernels(kernels))
        step()
        stack.enter_context(_torchs_kernels(kernels))
        kernels.clear()
        step()
    return kernels


def total(kernels: list[Kernel], kind: str = "other") -> int:
    return sum(kernel.bytes for kernel in kernels if kernel.kind == kind)
