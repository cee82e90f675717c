"""Interception of the few torch calls that go wrong on marked storage.

Each is installed when the first storage that needs it is marked, and changes no result. Dynamo is kept out
of the wrappers, which it would otherwise try to compile after a graph break.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from thunder_amp._torch.dispatch import (
    DispatchKey,
    DispatchKeySet,
    OpOverload,
    no_dispatch_modes,
    no_function_modes,
)

from . import watch

# Registrations last as long as their library.
_library = torch.library.Library("aten", "IMPL")


@functools.cache
def guard_storages(on_write: Callable[[UntypedStorage], bool]) -> None:
    """Report resized storages, and writes that somebody else's lazy clone would hide by marking again.

    `on_write` answers whether the storage is a watched one.
    """

    def before_lazy_clone(source: Tensor) -> None:
        storage = watch.plain_storage(source)
        if storage is not None and not watch.is_marked(source):
            on_write(storage)

    intercept(torch.ops.aten._lazy_clone.default, before_lazy_clone)

    resize = UntypedStorage.resize_

    @torch.compiler.disable
    @functools.wraps(resize)
    def resize_(storage: UntypedStorage, size: int) -> Any:
        # This is how FSDP frees a gathered weight, whose copy must go with it.
        if on_write(storage):
            watch.unmark(storage)
        return resize(storage, size)

    UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]
    if _resizing_breaks_marked_storage():
        intercept(torch.ops.aten.resize_as_.default, functools.partial(unmark_arguments, [0]))
        # Half of torch's kernels call the operator `resize_`, so only the method can be wrapped at no cost to them.
        Tensor.resize_ = _unmarking(Tensor.resize_)  # type: ignore[method-assign]


def intercept(op: OpOverload, before: Callable[..., None], library: torch.library.Library = _library) -> None:
    # Every call passes BackendSelect, under inference mode too, and only factories have a kernel there.
    @torch.compiler.disable
    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        before(*args)
        return op.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)

    library.impl(op, kernel, "BackendSelect", with_keyset=True)


def unmark_arguments(positions: list[int], *args: Any) -> None:
    for position in positions:
        tensors = (args[position],) if isinstance(args[position], Tensor) else args[position]
        if _may_hold_a_mark(tensors):
            for tensor in tensors:
                _unmark_tensor(tensor)


def _may_hold_a_mark(tensors: Sequence[Tensor]) -> bool:
    """Every optimizer of the process pays for this, so it runs no Python for each tensor."""
    try:
        return any(map(watch.is_marked, tensors))
    except RuntimeError:  # one is fake, or has no storage
        return True


def _unmark_tensor(tensor: Tensor) -> None:
    storage = watch.plain_storage(tensor)
    if storage is not None and watch.is_marked(tensor):
        watch.unmark(storage)


def _unmarking(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @torch.compiler.disable
    @functools.wraps(method)
    def unmark_first(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with no_function_modes():
            _unmark_tensor(tensor)
        return method(tensor, *args, **kwargs)

    return unmark_first


def _resizing_breaks_marked_storage() -> bool:
    """Newer torch fails an internal assertion at every write to a storage that was reallocated while marked."""
    with no_dispatch_modes():
        probe = torch.empty(1, device="cpu")
        watch.mark(probe)
        try:
            probe.resize_(2).data_ptr()
        except RuntimeError:
            return True
    return False
