"""Learning when the outermost autocast region ends, without patching torch.

Torch empties its own cast cache at that moment. We put the cast of a sentinel there and watch it die.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thunder_amp._state import nesting_depth
from thunder_amp._torch.dispatch import BareDispatchMode, suspended_dispatch_modes


def is_open() -> bool:
    """Whether this thread is inside any `torch.autocast`, enabled or not."""
    return nesting_depth() > 0


class RegionEnd(threading.local):
    """Calls back once when the region in which `arm` was called ends."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._token: weakref.ref[Tensor] | None = None

    def arm(self) -> None:
        if self._token is None or self._token() is None:
            callback = self._callback
            self._token = weakref.ref(_cast_held_by_torch(), lambda _: callback())


class _CatchOperand(BareDispatchMode):
    operand: Tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            self.operand = args[0]
            return args[0].new_empty(1, 1)
        return op(*args, **(kwargs or {}))


def _cast_held_by_torch() -> Tensor:
    with (
        suspended_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16, cache_enabled=True),
    ):
        sentinel = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        with _CatchOperand() as catch:
            torch.mm(sentinel, sentinel)
    return catch.__dict__.pop("operand")
