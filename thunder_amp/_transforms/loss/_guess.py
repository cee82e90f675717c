"""Guesses the gradient that will reach a loss, so that the forward can already compute the gradients behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers

_NO_GUESS = 0.0


@dataclass(eq=False)
class Guesser:
    """Expects the gradient of the last two steps again, provided that each forward is followed by its backward."""

    _next: float = 1.0
    _last: float = 1.0
    _forwards: int = 0  # since the last backward

    def __call__(self, dtype: torch.dtype) -> Tensor:
        guess, self._next = self._next, _NO_GUESS
        self._forwards += 1
        return torch.full((), guess, dtype=dtype, device="cpu")

    def learn(self, actual: float) -> None:
        self._next = actual if actual == self._last and self._forwards == 1 else _NO_GUESS
        self._last, self._forwards = actual, 0


@dataclass(eq=False)
class GuessedGradients:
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
