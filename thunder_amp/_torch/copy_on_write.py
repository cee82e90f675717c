"""Letting generated kernels read a tensor without clearing its storage's copy-on-write mark.

They ask for a writable address even of what they only read, and torch takes that for a write.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from thunder_amp._torch.dispatch import no_dispatch_modes, no_function_modes
from thunder_amp._torch.storage import address_of, is_copy_on_write, storage_at
from thunder_amp._torch.tensors import base_of

Result = TypeVar("Result")

_MOST_ALIASES = 256


def sparing_marks(kernel: Callable[..., Result], examples: Sequence[torch.Tensor]) -> Callable[..., Result]:
    """`kernel`, for calls whose first arguments have the shapes, strides and dtypes of `examples`."""
    # For each input that may be marked: its position, and its aliases by where they lie.
    spared: list[tuple[int, dict[tuple[int, Any], torch.Tensor]]] = [
        (position, {}) for position, example in enumerate(examples) if _is_worth_asking(example)
    ]
    if not spared:
        return kernel

    def call(*args: Any) -> Result:
        inputs = list(args)
        for position, aliases in spared:
            tensor = args[position]
            if is_copy_on_write(tensor):
                place = address_of(tensor), tensor.storage_offset()
                if (alias := aliases.get(place)) is None:
                    if len(aliases) >= _MOST_ALIASES:
                        aliases.clear()
                    alias = aliases[place] = _unowned_alias(tensor)
                inputs[position] = alias
        return kernel(*inputs)

    return call


def _is_worth_asking(tensor: torch.Tensor) -> bool:
    """Whether it is marked now, or is a weight or a view of one, which may be marked later.

    A vector with a storage to itself does not count. Most are norms' weights, which the cache never marks, and asking
    about them all at each call takes longer than casting the odd bias again.
    """
    base = base_of(tensor)
    is_weight = isinstance(base, torch.nn.Parameter) or base.requires_grad
    is_lone_vector = base.ndim <= 1 and tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_copy_on_write(tensor) or (is_weight and not is_lone_vector)


def _unowned_alias(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps no memory alive, so it may be read only while a tensor lies at this very place."""
    with no_function_modes(), no_dispatch_modes():
        storage = storage_at(address_of(tensor), tensor.device, tensor.untyped_storage().nbytes())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
