"""A view of a contiguous fake with symbolic sizes.

Torch's kernel matches old dimensions to new ones by their example sizes, and each match becomes a guard. A contiguous
tensor has a view of any shape with as many elements, so a trace needs none of those.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.tracing import infer_size

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def contiguous_view(operator: OpOverload, args: Sequence[Any]) -> torch.Tensor | None:
    """The result of `operator`, if it is such a view."""
    if operator not in _VIEWS or not any(isinstance(size, torch.SymInt) for size in (*args[0].shape, *args[1])):
        return None
    fake: torch.Tensor = args[0]
    strides = zip(fake.stride(), _strides(fake.shape), strict=True)
    if not (all(statically_known_true(a == b) for a, b in strides) and guard_or_false(fake.numel() != 0)):
        return None
    shape = infer_size(args[1], fake.numel())
    return fake.as_strided(shape, _strides(shape))


def _strides(shape: Sequence[Any]) -> list[Any]:
    strides: list[Any] = [1]
    for size in reversed(shape):
        strides.insert(0, strides[0] * size)
    return strides[1:]
