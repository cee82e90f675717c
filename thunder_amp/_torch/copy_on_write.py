"""Letting generated kernels read a tensor without clearing its storage's copy-on-write mark.

They ask for a writable address even of what they only read, and torch takes that for a write.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from thunder_amp._torch.dispatch import no_dispatch_modes, no_function_modes
from thunder_amp._torch.storage import address_of, is_copy_on_write, storage_at

Result = TypeVar("Result")

_MOST_ALIASES = 256


def sparing_marks(kernel: Callable[..., Result], examples: Sequence[torch.Tensor]) -> Callable[..., Result]:
    """`kernel`, for calls whose first arguments have the shapes, strides and dtypes of `examples`."""
    # For each input that may be marked: its position, and its aliases by where they lie.
    spared: list[tuple[int, dict[tuple[int, Any], torch.Tensor]]] = [
        (position, {}) for position, example in enumerate(examples) if may_be_marked(example)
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


def may_be_marked(tensor: torch.Tensor) -> bool:
    """Marked now, or a weight or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, torch.nn.Parameter) or base.requires_grad or is_copy_on_write(tensor)


def _unowned_alias(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps no memory alive, so it may be read only while a tensor lies at this very place."""
    with no_function_modes(), no_dispatch_modes():
        storage = storage_at(address_of(tensor), tensor.device, tensor.untyped_storage().nbytes())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
