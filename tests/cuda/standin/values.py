"""Values for ATen's operators: each CUDA kernel is replaced by the CPU's, over the same memory.

The replacement is in the dispatcher, below autocast, autograd and fake tensors, so all of those run as on a GPU.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from tests.cuda.standin import cuda_only
from tests.cuda.standin.memory import on_device, on_host, write

# These launch nothing, and work on the stand-in as they are.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense"}
_KEPT |= {"_efficientzerotensor", "_fused_sdp_choice", "_use_cudnn_ctc_loss", "_cudnn_rnn_flatten_weight"}
# These have one kernel for all devices, which launches without going through the dispatcher again.
_SHARED = {"copy_", "convolution", "_convolution", "convolution_backward"}

_library: torch.library.Library | None = None


def is_unwrapped(argument: torch.Argument, value: Any) -> bool:
    """A number that torch had wrapped in a tensor arrives in Python as a number again."""
    return str(argument.type) == "Tensor" and isinstance(value, Number)


def _run_on_cpu(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    schema = op._schema.arguments
    originals: dict[int, torch.Tensor] = {}  # by the id of the CPU tensor that is written in their place
    resizable: list[torch.Tensor] = []

    def to_cpu(argument: torch.Argument, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, torch.Tensor):
            return value
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        host = on_host(value, writable=is_written) if value.is_cuda else value
        if argument.is_out and value.is_cuda:
            host = host.clone()
            resizable.append(host)
        if is_written:
            originals[id(host)] = value
        return host

    by_name = {argument.name: argument for argument in schema}
    cpu_args = [tree_map(functools.partial(to_cpu, a), value) for a, value in zip(schema, args, strict=False)]
    cpu_kwargs = {name: tree_map(functools.partial(to_cpu, by_name[name]), value) for name, value in kwargs.items()}
    unwrapped = any(map(is_unwrapped, schema, args))  # then another overload fits
    result = cuda_only.VARIANTS.get(op, op.overloadpacket if unwrapped else op)(*cpu_args, **cpu_kwargs)
    for host in resizable:
        out = originals[id(host)]
        write(out if out.shape == host.shape else out.resize_(host.shape), host)

    def to_cuda(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else on_device(value)

    return tree_map(to_cuda, result)


def _below_autocast(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


@functools.cache
def launching_operators() -> list[OpOverload]:
    """Those that launch kernels themselves. All others call these."""
    operators = []
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in _KEPT:
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA") or overloaded in _SHARED:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                operators.append(op)
    return operators


@functools.cache
def _kernels() -> dict[OpOverload, Callable[..., Any]]:
    kernels = {op: functools.partial(_run_on_cpu, op) for op in launching_operators()}
    return {op: _below_autocast(kernel) for op, kernel in (kernels | cuda_only.attention_kernels()).items()}


def _switch(on: bool) -> None:
    global _library
    if on and _library is None:
        kernels = _kernels()
        _library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding a kernel
            for op, kernel in kernels.items():
                _library.impl(op, kernel, "CUDA")
    elif not on and _library is not None:
        _library._destroy()
        _library = None


@contextmanager
def computed(on: bool = True) -> Iterator[None]:
    """Inside, operators give values and launch nothing; with `on=False` they launch as on a GPU and write nothing."""
    # cuDNN would look for a GPU behind the stand-in's back.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    before = are_computed()
    _switch(on)
    try:
        yield
    finally:
        _switch(before)


def are_computed() -> bool:
    return _library is not None
