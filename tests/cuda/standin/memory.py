"""The stand-in's device memory is host memory, so a CPU tensor can alias any CUDA tensor."""

import torch

_CPU = torch.device("cpu")


def on_host(tensor: torch.Tensor, *, writable: bool = False) -> torch.Tensor:
    """A CPU alias, valid while `tensor` lives."""
    storage = tensor.untyped_storage()
    # As with a real kernel, only a writer ends copy-on-write sharing. The weight cache depends on that.
    address = storage.data_ptr() if writable else torch._C._data_address(tensor)
    alias = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    host.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def write(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Copy the CPU tensor `value` into the CUDA tensor `target`, which may be expanded."""
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    on_host(target, writable=True)[once].copy_(value[once])
    return target


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        parts = on_device(tensor._indices()), on_device(tensor._values())
        return torch.sparse_coo_tensor(*parts, tensor.shape, is_coalesced=tensor.is_coalesced(), check_invariants=False)
    return write(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda"), tensor)
