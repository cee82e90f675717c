"""The caller's stacks of modes and transforms."""

import contextlib
from collections.abc import Iterator

import torch
from torch._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._device import DeviceContext

__all__ = [
    "DeviceContext",
    "compiler_stance",
    "function_modes",
    "in_dual_level",
    "in_func_transform",
    "is_cudnn_deterministic",
    "is_cudnn_enabled",
    "is_deterministic",
    "is_jit_tracing",
    "is_onednn_enabled",
    "sdp_priority",
    "sdp_switches",
    "without_function_mode",
]

in_func_transform = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_deterministic = torch._C._get_deterministic_algorithms
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_cudnn_deterministic = torch._C._get_cudnn_deterministic
is_onednn_enabled = torch._C._get_mkldnn_enabled
sdp_priority = torch._C._get_sdp_priority_order
sdp_switches = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
)


def compiler_stance() -> str:
    """What `torch.compiler.set_stance` has set."""
    return eval_frame._stance.stance


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def without_function_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Leave `mode` for a while, if it is the innermost one."""
    count = torch._C._len_torch_function_stack()
    if not count or torch._C._get_function_stack_at(count - 1) is not mode:
        yield
        return
    torch._C._pop_torch_function_stack()
    try:
        yield
    finally:
        torch._C._push_on_torch_function_stack(mode)
