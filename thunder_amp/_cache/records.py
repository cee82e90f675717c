"""What the store knows: a record for each storage, an entry for each weight in it, and the entry's copies."""

import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .contents import Unchanged
from .recall import Recall
from .request import Layout, Request

WeightView = tuple[int, torch.Size, tuple[int, ...], torch.dtype]
Form = tuple[torch.dtype, Layout | None]


def geometry_of(weight: Tensor) -> WeightView:
    return int(weight.storage_offset()), weight.shape, weight.stride(), weight.dtype


# All that a hit needs, in a plain tuple because those unpack fastest: the copy, whether the storage must be
# marked, the storage, the geometry, the version, and a further test if there is one.
Shortcut = tuple[
    Tensor,
    bool,
    "weakref.ref[UntypedStorage]",
    int,
    torch.Size,
    tuple[int, ...],
    torch.dtype,
    int | None,
    Unchanged | None,
]
COPY_IN_SHORTCUT, VERSION_IN_SHORTCUT = 0, 7
Shortcuts = dict[int, Shortcut]  # by the weight's id


class Copy(NamedTuple):
    tensor: Tensor
    nbytes: int
    streams: list[torch.cuda.Stream]  # the one that made it, then those that have waited for it


@dataclass(eq=False, slots=True)
class WeightEntry:
    """One weight. It outlives its copies, so that it can remember how they were used."""

    name: str
    not_kept: str | None = None
    finalizer: "weakref.ref[Tensor] | None" = None

    copies: dict[Form, Copy] = field(default_factory=dict)
    shortcuts: set[tuple[object, int]] = field(default_factory=set)  # (table's key, weight's id)
    recalls: list[Recall] = field(default_factory=list)  # of the look-ups that it is a part of
    plain_dtypes: set[torch.dtype] = field(default_factory=set)  # asked for without a layout

    # Evidence about the value that the copies were made from. Tensors that are the same weight can count
    # versions apart, hence one for each id. No versions means no evidence.
    versions: dict[int, int | None] = field(default_factory=dict)
    sample: Unchanged | None = None
    whole: Unchanged | None = None
    lasting: bool = False  # beyond the region

    # Whether a copy is worth holding through a backward, judged by the weight's previous value.
    saw_backward: bool = False
    used_after_backward: bool = False
    expendable: bool = False
    used_again: bool = False  # this value, at any time

    def form_for(self, request: Request) -> Form:
        """A copy in any layout of the request's family serves it."""
        if request.layout and request.layout.family:
            for dtype, layout in self.copies:
                if dtype is request.dtype and layout and layout.family == request.layout.family:
                    return dtype, layout
        return request.dtype, request.layout


@dataclass(eq=False, slots=True)
class Record:
    """One storage. There is only one record, or marking again for one user would hide a write from another."""

    storage: "weakref.ref[UntypedStorage]"
    entries: dict[WeightView, WeightEntry] = field(default_factory=dict)
    marked: bool = False
    foreign: bool = False  # marking has failed
    captured: bool = False  # a CUDA graph may write to it
    unmovable_with: float = math.inf  # so many holders, when it last could not be moved out of a file
