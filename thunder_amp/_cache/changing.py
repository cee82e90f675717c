"""Weights that change at every step gain nothing from being marked, looked up and released. They are simply cast."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .casting import Caster
from .request import Pooled, Request

# After so many calls the cache is tried again, in case some other optimizer has been taking the steps.
_PATIENCE = 500


class _StepCounter:
    """Counts the steps of all optimizers."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.count += 1


_steps = functools.cache(_StepCounter)


def step_count() -> int:
    return _steps().count


class Changing:
    """The positions of such weights in one look-up. Being wrong about them costs casts, never a stale copy."""

    def __init__(self, positions: Sequence[int], requests: Sequence[Request], pooled: Pooled) -> None:
        self.positions = positions
        self.others = sorted(set(range(len(requests))) - set(positions))
        self.to_cast = [position for position in positions if not requests[position].may_be_uncast]
        self.caster = Caster([requests[position].dtype for position in self.to_cast], pooled is not Pooled.NONE)
        self._first_step, self._calls = step_count(), 0
        self._last_steps: dict[int, int] = {}  # by a weight's id, as several layers may use one trace

    def have_changed(self, weights: Sequence[Tensor]) -> bool:
        """Whether they seem to have, since this was last asked."""
        key, now = id(weights[self.positions[0]]), step_count()
        before, self._last_steps[key] = self._last_steps.get(key, self._first_step), now
        return before != now and all([weights[position].requires_grad for position in self.positions])  # noqa: C419

    def is_due_for_review(self) -> bool:
        self._calls += 1
        return self._calls > _PATIENCE
