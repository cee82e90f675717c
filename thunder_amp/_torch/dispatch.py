"""The dispatcher: its keys, its modes, and ways past them."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._library.simple_registry import singleton as operator_registry
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as suspended_dispatch_modes

__all__ = [
    "BareDispatchMode",
    "DispatchKey",
    "DispatchKeySet",
    "HigherOrderOperator",
    "NO_TORCH_FUNCTION",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "TorchDispatchMode",
    "all_operator_names",
    "count_function_modes",
    "excluding_keys",
    "has_kernel",
    "is_any_autocast_enabled",
    "is_key_excluded",
    "is_key_included",
    "keys_of",
    "no_autocast",
    "no_autograd",
    "no_dispatch_modes",
    "no_function_modes",
    "no_tracking",
    "operator_registry",
    "python_dispatcher",
    "suspended_dispatch_modes",
    "through_autograd",
    "with_tracking",
]

no_autocast = torch._C._DisableAutocast
no_autograd = torch._C._AutoDispatchBelowAutograd
no_tracking = torch._C._AutoDispatchBelowADInplaceOrView  # no autograd, nor its record of views and writes
with_tracking = functools.partial(torch._C._SetExcludeDispatchKeyGuard, DispatchKey.ADInplaceOrView, False)
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
excluding_keys = torch._C._ExcludeDispatchKeyGuard
keys_of = torch._C._dispatch_keys
is_key_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
all_operator_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
count_function_modes = torch._C._len_torch_function_stack
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def through_autograd() -> Iterator[None]:
    """Ops pass autograd's layer of the dispatcher, which takes composite ones apart, even under inference mode."""
    key = DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(key, False), torch._C._IncludeDispatchKeyGuard(key):
        yield


class BareDispatchMode(TorchDispatchMode):
    """Torch leaves its handler without the wrapper that keeps Dynamo out, which would import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
