"""Seeing writes to a storage through its copy-on-write mark.

A lazy clone marks the storage. Once the clone is gone, the first writable access clears the mark and copies
nothing. Unlike the version counter, that sees fused optimizers, `.data`, flat buffers and collectives.
"""

import weakref

from torch import Tensor, UntypedStorage

from thunder_amp._torch.dispatch import DispatchKey, DispatchKeySet, excluding_keys, keys_of
from thunder_amp._torch.storage import holders_of, is_copy_on_write, lazy_clone
from thunder_amp._torch.tensors import write_count

is_marked = is_copy_on_write

# Marking is bookkeeping: neither dispatch modes nor our own interception of lazy clones should see it.
_OBSERVERS = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.Python)
# Those whose marks we rely on, or did until a write cleared them. Empty while all weights change each step.
marked_on_cuda: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def mark(weight: Tensor) -> bool:
    """Mark the weight's storage. False for memory that torch's allocators do not own."""
    try:
        with excluding_keys(_OBSERVERS):
            lazy_clone(weight.detach())
    except RuntimeError:
        return False
    return rely_on_mark(weight)


def rely_on_mark(weight: Tensor) -> bool:
    """Whether it is marked, be it by somebody else's lazy clone. If so, the next write will clear the mark."""
    if weight.is_cuda:
        marked_on_cuda.add(weight.untyped_storage())
    return is_marked(weight)


def unmark(storage: UntypedStorage) -> None:
    """Clear the mark by asking for a writable address.

    Ops do that without the GIL, and torch does not expect two threads to do it at once. This holds the GIL.
    """
    marked_on_cuda.discard(storage)
    storage.data_ptr()


def has_other_holders(storage: UntypedStorage) -> bool:
    """Whether anything but one tensor and the Python object holds it: a view, an array, a DLPack capsule."""
    return holders_of(storage) > 2


def may_have_numpy_view(storage: UntypedStorage) -> bool:
    """`Tensor.numpy` fixes the storage's size for good, and the array holds the storage while it lives."""
    return not storage.resizable() and has_other_holders(storage)


def version_of(weight: Tensor) -> int | None:
    """The version counter, which inference tensors lack."""
    try:
        return write_count(weight)
    except RuntimeError:
        return None


def plain_storage(weight: Tensor) -> UntypedStorage | None:
    """The storage of an ordinary dense CPU or CUDA tensor, else None."""
    if not (weight.is_cpu or weight.is_cuda) or keys_of(weight).has(DispatchKey.Python):
        return None
    try:
        return weight.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, wrapped by torch.func, or a lazy module's
        return None
