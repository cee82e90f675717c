"""Autograd's engine and thread state, and torch.func's wrappers."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_functorch
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, get_gradient_edge

__all__ = [
    "DelayedError",
    "HOOKS_OF_TENSOR",
    "at_end_of_backward",
    "backward_id",
    "class_of",
    "count_results",
    "direct_apply",
    "edge_finder",
    "is_batched_or_dual",
    "is_functorch_wrapper",
    "is_wanted",
    "keeps_graph",
    "next_node_number",
    "number_of",
    "outside_functorch",
    "outside_vmap",
    "place_in_graph",
    "pop_saved_tensor_hooks",
    "push_saved_tensor_hooks",
    "run_engine",
    "running_node",
    "saved_by",
    "saves_result",
    "set_grad_mode",
    "top_saved_tensor_hooks",
    "unwrap_functorch",
    "versions_of",
    "zero_gradient",
]

HOOKS_OF_TENSOR = "_backward_hooks"

set_grad_mode = torch._C._set_grad_enabled
run_engine = torch.autograd.graph._engine_run_backward
next_node_number = torch.autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
DelayedError = torch._C._functions.DelayedError
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
unwrap_functorch = torch._C._functorch.get_unwrapped
backward_id = torch._C._current_graph_task_id
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
_unsafe_view = torch.ops.aten._unsafe_view.default._op
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python round it, which serves `setup_context` and torch.func's transforms."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def is_batched_or_dual(tensor: torch.Tensor) -> bool:
    """Whether a tensor may carry more than its memory shows."""
    return _is_batched(tensor) or is_functorch_wrapper(tensor) or forward_ad._current_level >= 0


def is_wanted(node: Any) -> bool:
    """Whether the running backward has a use for the gradient that goes to `node`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # so it says that `autograd.grad` was asked for this leaf
        return True


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Neither torch.func's transforms, nor the older vmap that batches gradients."""
    batching = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
    with outside_functorch(), torch._C._ExcludeDispatchKeyGuard(batching):
        yield


def place_in_graph(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose gradient goes to `tensor`, and that does not keep its memory alive."""
    place: torch.Tensor = _unsafe_view(tensor, tensor.shape)  # autograd takes it for no view
    place.data = tensor.new_empty(0)
    return place


@functools.cache
def _context_owns_node() -> bool:
    """In older versions of torch, a custom Function's context can outlive its node."""

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    with outside_vmap(), torch.enable_grad():
        ctx = Probe.apply(torch.empty(0, requires_grad=True)).grad_fn
    try:
        return bool(ctx.next_functions)
    except RuntimeError:
        return False


def edge_finder(ctx: Any, result: torch.Tensor | None) -> Callable[[], GradientEdge | None]:
    """Gives the edge to a custom Function's only result. It keeps the node alive where it can."""
    if result is not None or _context_owns_node():
        edge = GradientEdge(ctx, 0) if result is None else get_gradient_edge(result)
        return lambda: edge
    ref = weakref.ref(ctx)
    return lambda: None if (node := ref()) is None else GradientEdge(node, 0)


def zero_gradient(edge: GradientEdge) -> torch.Tensor:
    meta = edge.node._input_metadata[edge.output_nr]
    return torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        return [0 if x.is_inference() else x._version for x in tensors]


def number_of(node: Any) -> int:
    """Nodes are numbered as they are made."""
    return int(node._sequence_nr())


def class_of(node: Any) -> Any:
    """The custom Function that made a node."""
    return node._forward_cls


def count_results(node: Any) -> int:
    return len(node._input_metadata)


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_result(node: Any, index: int) -> bool:
    """Whether the formula of one of torch's own nodes reads that result of the node."""
    kind: Any = type(node)
    results = ("result", f"result{index}", "values", "solution", "eigenvalues", "eigenvectors")
    names = (field.removeprefix("_raw_saved_") for field in _saved_fields(kind))
    return any(name in results or name[0].isupper() for name in names)  # the latter name factors, as Q and R


def saved_by(node: Any) -> list[Any]:
    """What a node saved, as it is stored: no hook unpacks it, and a result of the node has no history."""
    kind: Any = type(node)
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    try:
        fields = [getattr(node, name) for name in (["_raw_saved_tensors"] if is_custom else _saved_fields(kind))]
    except RuntimeError:  # a gradient taken earlier has freed them
        return []
    stored = [saved for field in fields for saved in (field if isinstance(field, tuple) else [field])]
    return [None if saved is None else saved.data for saved in stored]
