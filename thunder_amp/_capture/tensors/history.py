"""What autograd knew of each op while the forward was recorded. A trace itself holds no history."""

from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._ir import Op, Value, leaves

Edge = tuple[Any, int]  # an autograd node, and which of its results a tensor is


@dataclass(frozen=True)
class Use:
    """One op, as autograd saw it."""

    grad_enabled: bool
    # For each tensor argument: its edge, the tensor itself if it is a leaf, or None if it needs no gradient.
    origins: list[Edge | torch.Tensor | None]


class History:
    def __init__(self) -> None:
        self.uses: dict[Op, Use] = {}
        self.names: dict[Edge, Value] = {}  # also of tensors that have since been written into

    def note(self, op: Op, arguments: Any) -> None:
        """`arguments` are the fakes that `op` was called with."""
        grad_enabled = torch.is_grad_enabled()
        fakes = [x for x in leaves(arguments) if isinstance(x, torch.Tensor)]
        values = [x for x in op.inputs if isinstance(x, Value)]
        origins = [self._origin(fake, value, grad_enabled) for fake, value in zip(fakes, values, strict=False)]
        self.uses[op] = Use(grad_enabled, origins)

    def _origin(self, fake: torch.Tensor, value: Value, grad_enabled: bool) -> Edge | torch.Tensor | None:
        if not fake.requires_grad:
            return None
        # Asking a view for its node can make one, or raise. With grad mode on, autograd has already asked.
        if fake.is_leaf or (fake._is_view() and not grad_enabled):
            return fake
        edge = fake.grad_fn, fake.output_nr
        self.names.setdefault(edge, value)
        return edge
