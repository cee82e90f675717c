"""What a tensor knows of its own past."""

import operator
from collections.abc import Callable

import torch

ABOUT_MEMORY = ("_version", "_base")  # attributes that tell of writes and of views

write_count: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # it raises for an inference tensor
count_writes = torch._C._increment_version  # one more, for each tensor of a list
is_view = torch.Tensor._is_view
assert_on_device = torch._assert_async
