"""Seeing writes to a storage through its copy-on-write mark.

A lazy clone marks the storage. Once the clone is gone, the first writable access clears the mark and copies
nothing. Unlike the version counter, that sees fused optimizers, `.data`, flat buffers and collectives.
"""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet

is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Of the storage. Unlike data_ptr(), this leaves the mark alone.
address_of: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]

# Marking is bookkeeping: neither dispatch modes nor our own interception of lazy clones should see it.
_OBSERVERS = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.Python)


def mark(weight: Tensor) -> bool:
    """Mark the weight's storage. False for memory that torch's allocators do not own."""
    try:
        with torch._C._ExcludeDispatchKeyGuard(_OBSERVERS):
            torch._lazy_clone(weight.detach())
    except RuntimeError:
        return False
    return is_marked(weight)


def unmark(storage: UntypedStorage) -> None:
    """Clear the mark by asking for a writable address.

    Ops do that without the GIL, and torch does not expect two threads to do it at once. This holds the GIL.
    """
    storage.data_ptr()


def may_be_watched(tensor: Tensor) -> bool:
    """Marked now, or a parameter in a flat buffer, which any of its neighbours may get marked."""
    is_part = isinstance(tensor, torch.nn.Parameter) and tensor.nbytes < tensor.untyped_storage().nbytes()
    return is_part or is_marked(tensor)


def for_reading(tensor: Tensor) -> Tensor:
    """The same memory for a generated kernel, which asks for a writable address even of what it only reads."""
    if not is_marked(tensor):
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(address_of(tensor), tensor.device, storage.nbytes())
    alias.owner = storage  # type: ignore[attr-defined]
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def has_other_holders(storage: UntypedStorage) -> bool:
    """Whether anything but one tensor and the Python object holds it: a view, an array, a DLPack capsule."""
    return torch._C._storage_Use_Count(storage._cdata) > 2


def may_have_numpy_view(storage: UntypedStorage) -> bool:
    """`Tensor.numpy` fixes the storage's size for good, and the array holds the storage while it lives."""
    return not storage.resizable() and has_other_holders(storage)


def version_of(weight: Tensor) -> int | None:
    """The version counter, which inference tensors lack."""
    try:
        return weight._version
    except RuntimeError:
        return None


def plain_storage(weight: Tensor) -> UntypedStorage | None:
    """The storage of an ordinary dense CPU or CUDA tensor, else None."""
    if not (weight.is_cpu or weight.is_cuda) or torch._C._dispatch_keys(weight).has(DispatchKey.Python):
        return None
    try:
        return weight.untyped_storage()
    except RuntimeError:  # sparse, or wrapped by torch.func
        return None
