"""Blocks in which our own work on tensors is hidden from the caller's modes, hooks, autocast and autograd."""

import contextlib
from collections.abc import Iterator

import torch

from thunder_amp._torch.autograd import pop_saved_tensor_hooks, push_saved_tensor_hooks, top_saved_tensor_hooks
from thunder_amp._torch.dispatch import no_autocast, no_function_modes, suspended_dispatch_modes, with_tracking


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the compiler's own tensors from the caller's dispatch modes and saved-tensor hooks."""
    hooks = []
    while (pair := top_saved_tensor_hooks(True)) is not None:
        hooks.append(pair)
        pop_saved_tensor_hooks()
    try:
        with suspended_dispatch_modes():
            yield
    finally:
        for pair in reversed(hooks):
            push_saved_tensor_hooks(*pair)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """In the middle of tracing, run code as eager would."""
    with unobserved(), no_function_modes():
        yield


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Work on tensors as they are: no mode, no autocast, no autograd."""
    with (
        real_tensors(),
        torch.inference_mode(False),
        with_tracking(),  # a kernel may be compiled in the middle of a trace that runs without
        torch.no_grad(),
        no_autocast(),
    ):
        yield
