"""Autograd's engine and thread state, and torch.func's wrappers."""

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_functorch

__all__ = [
    "DelayedError",
    "is_functorch_wrapper",
    "keeps_graph",
    "next_node_number",
    "outside_functorch",
    "pop_saved_tensor_hooks",
    "push_saved_tensor_hooks",
    "run_engine",
    "running_node",
    "set_grad_mode",
    "top_saved_tensor_hooks",
    "unwrap_functorch",
]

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
