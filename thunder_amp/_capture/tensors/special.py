"""Tensor methods that mean more than their ops: hooks, printing, reading values, changing a tensor's identity."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import USE_DYNAMO, UnsupportedError, value_needed
from thunder_amp._ir import Handle, Site
from thunder_amp._patches.versions import LINEAR_KEEPS_SYMBOLS
from thunder_amp._paths import ModulePaths
from thunder_amp._policy import ModuleStack

Tensor = torch.Tensor


class Host(Protocol):
    """What the tensor half of a capture needs from the Python half."""

    recorder: Recorder
    uniform: dict[int, Tensor]  # the results of torch.rand

    def site(self) -> Site: ...
    def modules(self) -> ModuleStack: ...
    def paths(self) -> ModulePaths: ...
    def report_unguarded(self, what: str) -> None: ...
    def replay(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None: ...
    def for_backward(self, value: Any) -> Handle: ...


def _run_hook(hook: Callable[[Tensor], Tensor | None], grad: Tensor) -> Tensor:
    changed = hook(grad)
    return grad if changed is None else changed


def _register_hook(host: Host, fn: Any, tensor: Tensor, hook: Callable[..., Any]) -> Any:
    recorder = host.recorder
    if not recorder.fakes.owns(tensor):  # it outlives the call, and so does its hook
        host.replay(fn, tensor, hook)
        return fn(recorder.fake(tensor), lambda grad: None)
    handle = host.for_backward(hook)

    def record(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        with recorder.fakes.scratch():
            changed = torch.empty_like(grad)
            output = recorder.define(changed)
        views = {output.name: recorder.name_of(grad).name}
        recorder.emit(_run_hook, (handle, grad), output, name="tensor_hook", keep=True, views=views)
        return changed

    return fn(tensor, record)


def _describe(host: Host, fn: Any, tensor: Tensor, *_: Any, **__: Any) -> str:
    host.report_unguarded("the text of a tensor, whose values are not known while tracing")
    return f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype})"


def _set_requires_grad(host: Host, fn: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    fake = host.recorder.fake(tensor)
    if fake is not tensor and fake.requires_grad != requires_grad:
        raise UnsupportedError(f"requires_grad of a tensor from outside the function is changed. {USE_DYNAMO}")
    return tensor if fn(fake, requires_grad) is fake else None


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"{what} cannot be traced. {USE_DYNAMO}")

    return refuse


def _read_value(host: Host, fn: Any, tensor: Tensor) -> Any:
    try:
        return fn(host.recorder.fake(tensor))
    except GuardOnDataDependentSymNode:
        raise value_needed() from None


def _identity(host: Host, fn: Any, first: Any, *more: Any) -> Any:
    return fn(first, *more)


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.register_hook: _register_hook,
    Tensor.__repr__: _describe,
    Tensor.__format__: _describe,
    Tensor.__hash__: _identity,
    torch.amp._enter_autocast: _identity,  # a region in an FX graph
    torch.amp._exit_autocast: _identity,
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.data.__set__: _refusal("Assigning to a tensor's .data"),  # type: ignore[attr-defined]
    Tensor.grad.__set__: _refusal("Assigning to a tensor's .grad"),  # type: ignore[union-attr]
    Tensor.set_: _refusal("Tensor.set_"),
    Tensor.retain_grad: _refusal("retain_grad()"),
    Tensor.register_post_accumulate_grad_hook: _refusal("Registering a post-accumulation hook"),
    Tensor.backward: _refusal("A call of backward()"),
    torch.autograd.backward: _refusal("A call of backward()"),
    torch._pack_padded_sequence: _refusal("Packing sequences, whose sizes depend on the values of their lengths,"),
    Tensor.numpy: _refusal("Converting a tensor to NumPy"),
    Tensor.__array__: _refusal("Converting a tensor to NumPy"),
    Tensor.data_ptr: _refusal("Reading a tensor's address"),
}
HANDLERS.update(dict.fromkeys((Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__), _read_value))


def _all_float32(*values: Any) -> bool:
    return all(x.dtype is torch.float32 for x in values if isinstance(x, Tensor))


def _projects_strided_input(fn: Any, args: Sequence[Any]) -> bool:
    functional = torch.nn.functional
    is_projection = fn is functional.linear or fn is functional.multi_head_attention_forward
    return is_projection and bool(args) and args[0].ndim > 2 and not args[0].is_contiguous()


def evaluate(host: Host, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `fn` on fakes, knowing that `torch.rand([]) < p` is decided for a `p` outside (0, 1), as in LayerDrop."""
    if fn in (Tensor.lt, Tensor.__lt__) and id(args[0]) in host.uniform and type(args[1]) in (int, float):
        if not 0 < args[1] < 1 and args[0].ndim == 0 and args[0]._version == 0:
            return torch.tensor(args[1] >= 1, device=args[0].device)
    if fn is torch.stft and host.recorder.fakes.symbols and _all_float32(*args, *kwargs.values()):
        fn = torch._refs.stft  # the C++ one fixes the signal's length; autocast has nothing to cast for either
    if not LINEAR_KEEPS_SYMBOLS and host.recorder.fakes.symbols and _projects_strided_input(fn, args):
        with host.recorder.fakes.python_kernels():
            return fn(*args, **kwargs)
    result = fn(*args, **kwargs)
    if fn is torch.rand:
        host.uniform[id(result)] = result
    return result
