"""Writes into fake tensors. One through `.data` is in no count but that of the `.data` itself."""

import weakref

import torch
from torch import Tensor

from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.tensors import write_count

_written_through_data: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def data_of(tensor: Tensor) -> Tensor:
    """A trace writes into this where the function did, so that the write stays out of the tensor's count."""
    return tensor.data


def note_write_through_data(fake: Tensor) -> None:
    _written_through_data.add(fake.untyped_storage())


def is_written(fake: Tensor) -> bool:
    with no_function_modes():
        return bool(write_count(fake)) or (
            fake.layout is torch.strided and fake.untyped_storage() in _written_through_data
        )
