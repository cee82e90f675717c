"""Ways to observe the weight cache that do not rely on what it reports."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import thunder_amp


def unfused(function: Callable[..., Any], **options: Any) -> Any:
    return thunder_amp.jit(function, executors=["torch"], **options)


def in_region(function: Callable[..., Any], *args: Any, **autocast: Any) -> Any:
    """One call in a region of its own, as Lightning makes it."""
    with torch.autocast("cpu", **autocast):
        return function(*args)


def assert_same(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def fill_unseen(weight: Tensor, byte: int) -> None:
    """Overwrite a weight behind torch's back. Only a result made from a kept copy is unaffected."""
    address = torch._C._data_address(weight) + weight.storage_offset() * weight.element_size()
    ctypes.memset(address, byte, weight.nbytes)


class WeightCasts(TorchDispatchMode):
    """Sees every cast of the given weights' memory at the dispatcher, and follows the copies' lives."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._weights = list(weights)
        self._copies: list[weakref.ref[torch.UntypedStorage]] = []

    @property
    def count(self) -> int:
        return len(self._copies)

    @property
    def alive(self) -> int:
        return sum(copy() is not None for copy in self._copies)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # In inference mode `to` arrives whole.
        is_cast = op.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to) and result.dtype != args[0].dtype
        if is_cast and not types and any(args[0].untyped_storage() is w.untyped_storage() for w in self._weights):
            self._copies.append(weakref.ref(result.untyped_storage()))
        return result
