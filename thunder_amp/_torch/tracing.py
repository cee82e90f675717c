"""Fake tensors, symbolic sizes, and the calls that only a tracer meets."""

import torch
from torch._dynamo.source import LocalSource
from torch._functorch.autograd_function import autograd_function_apply
from torch._guards import TracingContext, active_fake_mode, detect_fake_mode
from torch._higher_order_ops.wrap import tag_activation_checkpoint, wrap_activation_checkpoint
from torch._prims_common import infer_size
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "LocalSource",
    "PythonPrinter",
    "TracingContext",
    "active_fake_mode",
    "autograd_function_apply",
    "cudnn_rnn",
    "detect_fake_mode",
    "enter_autocast",
    "exit_autocast",
    "first_name_of",
    "infer_size",
    "is_about_fakes",
    "is_all_true",
    "marked_dims",
    "pack_padded_sequence",
    "python_stft",
    "set_conj",
    "set_neg",
    "tag_activation_checkpoint",
    "tracing_context",
    "wrap_activation_checkpoint",
]

tracing_context = torch._guards.tracing
is_all_true = torch._is_all_true
python_stft = torch._refs.stft
enter_autocast = torch.amp._enter_autocast
exit_autocast = torch.amp._exit_autocast
pack_padded_sequence = torch._pack_padded_sequence
cudnn_rnn = torch._cudnn_rnn
set_conj = torch._C._set_conj
set_neg = torch._C._set_neg


def first_name_of(symbol: torch.SymInt) -> str:
    """The one that it was made with. Torch may since have found it equal to another, or to a constant."""
    return str(symbol.node._expr)


def is_about_fakes(error: BaseException) -> bool:
    """Whether torch has raised it only because a tensor is fake."""
    return isinstance(error, RuntimeError) and (
        type(error).__module__ == FakeTensor.__module__ or FakeTensor.__name__ in str(error)
    )


def marked_dims(tensor: torch.Tensor) -> set[int]:
    """Those that `torch._dynamo.mark_dynamic` or `maybe_mark_dynamic` was called for."""
    marks = vars(tensor)
    return {*marks.get("_dynamo_dynamic_indices", ()), *marks.get("_dynamo_weak_dynamic_indices", ())}
