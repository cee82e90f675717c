"""Tensor methods that talk to autograd: hooks, retained gradients, backward()."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture.tensors.host import Host, refusal

Tensor = torch.Tensor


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


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.register_hook: _register_hook,
    Tensor.retain_grad: refusal("retain_grad()"),
    Tensor.register_post_accumulate_grad_hook: refusal("Registering a post-accumulation hook"),
    Tensor.backward: refusal("A call of backward()"),
    torch.autograd.backward: refusal("A call of backward()"),
}
