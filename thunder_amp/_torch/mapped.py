"""What it takes to move a storage to other memory."""

import torch

CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, for all the tensors that lie in them."""
    a._swap_data_ptr_(b)  # type: ignore[attr-defined]


def owners_of(tensor: torch.Tensor) -> int:
    """How many hold this very tensor in C++, the Python object included."""
    return int(tensor._use_count())  # type: ignore[attr-defined]
