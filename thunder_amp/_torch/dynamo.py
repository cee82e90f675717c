"""What `torch.compile` returns, its frames, and the notes that it leaves on functions and graphs."""

from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch._dynamo import eval_frame
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.types import FrameAction, FrameExecStrategy

__all__ = [
    "OptimizedModule",
    "checkpoint_context_of",
    "eval_frame",
    "hidden_from_dynamo",
    "innermost_backend",
    "is_disabled",
    "is_entry",
    "is_wrapper",
    "source_of",
    "wrapped_function",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_dynamo(fn: Function) -> Function:
    """Dynamo begins no compilation in it, nor in what it calls. Unlike `torch.compiler.disable`, this costs no time."""
    torch._C._dynamo.eval_frame.set_code_exec_strategy(
        fn.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    )
    return fn


def _mark_on(fn: FunctionType, name: str) -> Any:
    """`functools.wraps` copies Dynamo's marks to every decorator further out, so ask whose code this is."""
    is_dynamos = f"{fn.__globals__.get('__name__')}.".startswith("torch._dynamo.")
    return fn.__dict__.get(name) if is_dynamos else None


def wrapped_function(fn: FunctionType) -> Any:
    """What one of Dynamo's wrappers stands for; None for any other function."""
    return _mark_on(fn, "_torchdynamo_orig_callable")


def is_disabled(fn: FunctionType) -> bool:
    """Whether it is the work of `torch.compiler.disable`."""
    return bool(_mark_on(fn, "_torchdynamo_disable"))


def innermost_backend(context: Any) -> Any:
    """Of the context object that `torch.compile` makes: what lies inside Dynamo's own layers."""
    layer: Any = getattr(context, "callback", None)
    while hasattr(layer, "_torchdynamo_orig_backend"):
        layer = layer._torchdynamo_orig_backend
    return layer


def is_wrapper(frame: FrameType) -> bool:
    """Whether it is one that Dynamo puts round a graph."""
    return frame.f_code.co_name == "_fn"


def is_entry(frame: FrameType) -> bool:
    """Whether this is the call of something that `torch.compile` returned."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame)


def source_of(node: torch.fx.Node) -> str | None:
    """Dynamo's code for an input, such as `L['self']._modules['fc']._parameters['bias']`."""
    source = getattr(node, "_dynamo_source", None)
    return None if source is None else str(source.name)


def checkpoint_context_of(body: torch.fx.GraphModule) -> Callable[..., Any] | None:
    """The `context_fn` of the checkpoint whose graph this is."""
    context_fn: Callable[..., Any] | None = body.meta.get("_checkpoint_context_fn")
    return context_fn
