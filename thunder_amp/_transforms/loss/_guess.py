"""Guesses the gradient that will reach a loss, so that the forward can already compute the gradients behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._torch.autograd import top_saved_tensor_hooks

_NO_GUESS = 0.0  # so a gradient of zero is never guessed
_HITS_FOR_A_MISS = 2  # a right guess saves one product, and a wrong one wastes two


class Guesser:
    """Expects a gradient again once it has come in several steps running, each of one forward and one backward."""

    def __init__(self) -> None:
        self._steps_needed = 2
        self._last, self._steps = 1.0, self._steps_needed + _HITS_FOR_A_MISS
        self._forwards = 0  # since the last backward

    def __call__(self, dtype: torch.dtype) -> Tensor:
        self._forwards += 1
        # A hook on saved tensors may compress them, and would get gradients where eager gives it none.
        guesses = self._steps >= self._steps_needed and self._forwards == 1 and not top_saved_tensor_hooks(True)
        return torch.full((), self._last if guesses else _NO_GUESS, dtype=dtype, device="cpu")

    def learn(self, actual: float) -> None:
        if actual != self._last or self._forwards != 1:
            if 0 <= self._steps - self._steps_needed < _HITS_FOR_A_MISS:
                self._steps_needed *= 2  # guessing has cost more than it saved
            self._steps = 0
        self._steps += self._forwards == 1
        self._last, self._forwards = actual, 0


@dataclass(eq=False)
class GuessingLoops:
    """Each guess is saved for its own backward, which checks it. So a wrong one costs time and changes no result."""

    guesser: Guesser
    loss_alone: Callable[..., list[Tensor]]
    with_gradients: Callable[..., list[Tensor]]  # its first result is that of `loss_alone`
    dtype: torch.dtype

    def forward(
        self, guess: Tensor, for_loss: Sequence[Any], for_gradients: Sequence[Any], shapes: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        if guess.item() != _NO_GUESS:
            return self.with_gradients(*for_gradients)
        return [*self.loss_alone(*for_loss), *(_buffers.empty(shape, self.dtype).zero_() for shape in shapes)]

    def backward(
        self, incoming: Tensor, guess: Tensor, guessed: Sequence[Tensor], for_gradients: Sequence[Any]
    ) -> list[Tensor]:
        actual = incoming.item()
        self.guesser.learn(actual)
        if actual != _NO_GUESS and actual == guess.item():
            return [_buffers.empty(x.shape, x.dtype).copy_(x) for x in guessed]  # copies: the graph may be retained
        return self.with_gradients(*for_gradients)[1:]
