"""Whether a tensor is no more than its memory, which is all that a generated kernel reads."""

from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from thunder_amp._torch.dispatch import DispatchKey, is_key_included, keys_of
from thunder_amp._torch.modes import in_dual_level

_ORDINARY_KEYS = ("ADInplaceOrView", "CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA")
_ORDINARY = torch._C.DispatchKeySet(DispatchKey.Undefined)
for _name in _ORDINARY_KEYS:
    _ORDINARY = _ORDINARY.add(torch._C._dispatch_key_parse(_name))
_OTHER_KEYS = ~_ORDINARY.raw_repr()


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether nothing stands between an op on them and its kernel.

    That rules out lazy conjugation, negation and zeros, subclasses that dispatch, the wrappers of `torch.func` and
    `vmap`, dispatch modes, and tangents.
    """
    if is_key_included(DispatchKey.Python):
        return False
    if in_dual_level() and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return False
    return not any([keys_of(tensor).raw_repr() & _OTHER_KEYS for tensor in tensors])  # noqa: C419, a list is quicker


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments have the types, dispatch keys, dtypes, devices, shapes and strides of `tensors`,
    and that the thread's dispatch modes are on or off as they are now. It fails if a tensor occurs twice."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Likeness:
    """A `likeness_test` for the tensors that it was last shown. It also covers `requires_grad`."""

    def __init__(self) -> None:
        self.are_alike: Callable[..., bool] = lambda *tensors: False

    def remember(self, *tensors: torch.Tensor) -> None:
        self.are_alike = likeness_test(tensors)
