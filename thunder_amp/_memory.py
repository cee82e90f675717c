"""Small questions about tensors' memory that torch's public interface does not answer."""

from collections.abc import Sequence

import torch


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they lie in one storage. Unlike a comparison of addresses, this leaves the weight cache's marks alone."""
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def strided_zeros(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    zeros = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]  # the strides may overlap
    return zeros
