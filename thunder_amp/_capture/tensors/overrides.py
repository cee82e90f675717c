"""Runs one torch call as a Policy says. It works alike on fake tensors and on real ones."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._errors import PolicyError
from thunder_amp._ir import substitute, tensors_in
from thunder_amp._policy import Override
from thunder_amp._spellings import CONVERSIONS
from thunder_amp._state import DEVICE_TYPES
from thunder_amp._torch.dispatch import no_autocast
from thunder_amp._torch.storage import storage_of
from thunder_amp._torch.tensors import write_count

Evaluate = Callable[[Sequence[Any], dict[str, Any]], Any]

_WRITES_OR_ASKS = re.compile(r"__(i(add|sub|mul|truediv|floordiv|div|mod|pow)|setitem|set|get)__|.*[^_]_")
_QUESTIONS = {"size", "dim", "numel", "stride", "item", "tolist", "is_floating_point", "is_contiguous", "__len__"}
# They are about the very tensors that they get, so a copy in another dtype will not do.
_NO_COMPUTATIONS = {"backward", "__deepcopy__"}
_PACKAGES_WITHOUT_COMPUTATIONS = ("torch.autograd", "torch.distributed")


def autocast_devices(tree: Any) -> set[str]:
    devices = {x.device.type for x in tensors_in(tree)}
    return {device for device in devices if device in DEVICE_TYPES and torch.is_autocast_enabled(device)}


def is_overridable(fn: Any, kwargs: dict[str, Any]) -> bool:
    """As with autocast, a call that writes into a tensor or names its own dtype is left alone."""
    name = getattr(getattr(fn, "overloadpacket", fn), "__name__", "")
    if name in CONVERSIONS or name in _QUESTIONS or _WRITES_OR_ASKS.fullmatch(name):
        return False
    if name in _NO_COMPUTATIONS or str(getattr(fn, "__module__", "")).startswith(_PACKAGES_WITHOUT_COMPUTATIONS):
        return False
    return kwargs.get("out") is None and not kwargs.get("inplace") and kwargs.get("dtype") is None


def run_overridden(
    run: Evaluate,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    override: Override,
    devices: set[str],
    forget: Callable[[], None] = lambda: None,
) -> Any:
    """`run(args, kwargs)` under `override`, for the tensors on `devices`. `forget` discards a first attempt."""
    if not override.forced:
        with contextlib.ExitStack() as stack:
            for device in devices:
                stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_dtype(device, override.dtype)
            return run(args, kwargs)

    copies: dict[int, torch.Tensor] = {}

    def cast(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.device.type not in devices:
            return x
        if x.dtype in (override.dtype, torch.float64):
            return x
        if id(x) not in copies:  # attention asks whether `query is key`
            copies[id(x)] = x.to(override.dtype)
        return copies[id(x)]

    with no_autocast():
        result = run(substitute(cast, args), substitute(cast, kwargs))
    if any(write_count(copy) for copy in copies.values() if not copy.is_inference()):
        raise refusal_to_write(override)
    # A question about a tensor or a view of it is no computation: it must see the tensor, not a copy.
    if copies and set(map(storage_of, tensors_in(result))) <= set(map(storage_of, copies.values())):
        forget()
        return run(args, kwargs)
    return result


def refusal_to_write(override: Override) -> PolicyError:
    return PolicyError(
        f"This call writes into an argument, so the Policy's {override.key!r} cannot make it {override.dtype}: "
        "the write would go to a copy. Give the key that argument's dtype, or leave it out."
    )
