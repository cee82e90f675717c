"""Tensor methods that talk to autograd: hooks, retained gradients, backward()."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture.tensors.history import TensorHook
from thunder_amp._capture.tensors.host import Host
from thunder_amp._errors import UnsupportedError, refusal

Tensor = torch.Tensor


def as_traced(new: Tensor, old: Tensor) -> Tensor:
    """The gradient that a hook gave for `old`, in the layout that the rest of the backward was traced with."""
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise RuntimeError("A backward hook changed the shape or the dtype of a gradient.")
    result = torch.empty_like(old)
    return new if new.stride() == result.stride() else result.copy_(new)


def _run_hook(hook: Callable[[Tensor], Tensor | None], grad: Tensor) -> Tensor:
    changed = hook(grad)
    return as_traced(grad if changed is None else changed, grad)


def _register_hook(host: Host, fn: Any, tensor: Tensor, hook: Callable[..., Any]) -> Any:
    """The assembly decides later whether the hook goes on the real tensor, or into the backward trace."""
    recorder = host.recorder

    def record(grad: Tensor | None) -> Tensor | None:
        if noted.late is None:
            raise UnsupportedError("A gradient that the function takes itself passes through a tensor's hook.")
        if grad is None:
            return None
        with recorder.fakes.scratch():
            changed = torch.empty_like(grad)
            output = recorder.define(changed)
        views = {output.name: recorder.name_of(grad).name}
        recorder.emit(_run_hook, (noted.late, grad), output, name="tensor_hook", keep=True, views=views)
        return changed

    fake = recorder.fake(tensor)
    noted = TensorHook(fake, hook, fn(fake, record), fake.grad_fn, fake.output_nr)
    recorder.history.hooks.append(noted)
    return noted.handle


def _retain_grad(host: Host, fn: Any, tensor: Tensor) -> None:
    fake = host.recorder.fake(tensor)
    if not fake.requires_grad:
        fn(fake)  # raises
    if not fake.is_leaf:
        host.replay(fn, tensor)


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.register_hook: _register_hook,
    Tensor.retain_grad: _retain_grad,
    Tensor.register_post_accumulate_grad_hook: refusal("Registering a post-accumulation hook"),
    Tensor.backward: refusal("A call of backward()"),
    torch.autograd.backward: refusal("A call of backward()"),
}
