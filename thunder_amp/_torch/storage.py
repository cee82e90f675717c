"""Small questions about tensors' memory that torch's public interface does not answer."""

import functools
from collections.abc import Callable, Sequence

import torch

is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Of the storage. Unlike data_ptr(), this leaves a copy-on-write mark alone.
address_of: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
storage_at = torch._C._construct_storage_from_data_pointer
lazy_clone = torch._lazy_clone
copy_each = torch._foreach_copy_
# Straight to the kernel, for new tensors that neither autograd nor a mode nor the weight cache needs to hear of.
copy_each_on_cuda = functools.partial(
    torch.ops.aten._foreach_copy_.default.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
)
# `empty_strided` past the dispatcher. It takes tuples.
empty_on_cpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# `as_strided` past the dispatcher, with an offset that counts from the tensor's own. It checks no bounds, and the
# result has a version counter of its own and no history.
reinterpret: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def storage_of(tensor: torch.Tensor) -> int:
    """A number that tensors have in common exactly when they lie in one storage."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def holders_of(storage: torch.UntypedStorage) -> int:
    """How many tensors and other objects hold it, the Python object included."""
    return torch._C._storage_Use_Count(storage._cdata)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they lie in one storage. Unlike a comparison of addresses, this leaves the weight cache's marks alone."""
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a block of memory without gaps or overlaps."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def strided_zeros(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    zeros = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]  # the strides may overlap
    return zeros


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The CPU allocator, oneDNN and nvFuser raise plain RuntimeErrors."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
