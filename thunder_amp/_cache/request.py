"""What a compiled trace may ask of the cache."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

Lifetime = Literal["auto", "region", "always"]


class Pooled(enum.Enum):
    """Which copies live so briefly that they are made in the kept buffers."""

    NONE = enum.auto()
    UNKEPT = enum.auto()  # those that serve one call
    TRAINABLE = enum.auto()  # those too, and all that the next optimizer step will outdate


@dataclass(frozen=True)
class Layout:
    """A rearrangement of a copy that makes a GEMM faster. Layouts of one name are interchangeable."""

    name: str
    arrange: Callable[[Tensor], Tensor] = field(compare=False, repr=False)
    family: str | None = None  # whoever asks for one layout of a family can use any, so a weight is kept in just one


@dataclass(frozen=True)
class Request:
    """One cast of one weight. The name is only for reports."""

    name: str
    dtype: torch.dtype
    layout: Layout | None = None
    may_be_uncast: bool = False  # its reader takes the weight itself too, where no copy would be kept
    transposed: bool = False  # its reader wants `copy.t()`, which is a view of the one copy that all readers share
    is_guarded: bool = False  # the trace's guards have fixed the weight's dtype, device, shape and strides
