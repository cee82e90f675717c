"""`cross_entropy(logits.transpose(1, 2), labels)`, the way to give it a batch of sequences, is recorded row by row.

Torch would copy the logits into the transposed layout first. Row by row it is the loss that a later pass fuses.
"""

from typing import Any

import torch
from torch import Tensor

from thunder_amp._transforms import LEAST_CLASSES

_DEPRECATED = ("size_average", "reduce")


def cross_entropy(input: Any, target: Any, **options: Any) -> Tensor:
    if not _has_classes_innermost(input, target) or any(options.get(name) is not None for name in _DEPRECATED):
        return torch.nn.functional.cross_entropy(input, target, **options)
    losses = torch.nn.functional.cross_entropy(input.movedim(1, -1).flatten(0, -2), target.flatten(), **options)
    return losses.view(target.shape) if losses.ndim else losses


def _has_classes_innermost(logits: Any, target: Any) -> bool:
    if not isinstance(logits, Tensor) or not isinstance(target, Tensor) or target.dtype is not torch.int64:
        return False
    if logits.ndim < 3 or type(logits.shape[1]) is not int or logits.shape[1] < LEAST_CLASSES:
        return False
    return logits.stride(1) == 1 and target.shape == (logits.shape[0], *logits.shape[2:])
