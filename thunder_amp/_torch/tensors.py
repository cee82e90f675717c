"""What a tensor knows of its own past."""

import operator
from collections.abc import Callable

import torch

ABOUT_MEMORY = ("_version", "_base")  # attributes that tell of writes and of views

write_count: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # it raises for an inference tensor
count_writes = torch._C._increment_version  # one more, for each tensor of a list
is_view = torch.Tensor._is_view
assert_on_device = torch._assert_async


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def counted_with(owner: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """`view`, with the version counter of `owner`."""
    result = owner.detach()
    result.data = view
    return result


def as_if_viewed_with_grad(view: torch.Tensor) -> None:
    """Autograd refuses to record a write into a view that was taken with grad mode off."""
    torch._C._autograd._set_creation_meta(view, torch._C._autograd.CreationMeta.DEFAULT)
