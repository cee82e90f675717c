"""The small Functions, modes and hooks with which a replay steers autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thunder_amp._torch.dispatch import TorchDispatchMode

Tensor = torch.Tensor
Hooks = Mapping[int, Callable[[Tensor], Tensor | None]]


class Attach(torch.autograd.Function):
    """The values of one tensor with the history of another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def with_backward(backward: Callable[..., Any]) -> Any:
    """A Function with a user's backward. Its forward is done: `prepare` fills the context and gives the results."""

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            return Replayed.prepare(ctx)

        prepare: Callable[[Any], Any]

    Replayed.backward = staticmethod(backward)  # type: ignore[method-assign]
    return Replayed


class Supplying(TorchDispatchMode):
    """Below autograd, answers one operator's call without running it."""

    def __init__(self, operator: Any, results: Callable[[], Any]) -> None:
        super().__init__()
        self._operator, self._results = operator, results
        self.copies: list[Tensor] = []  # that autograd made of an argument that is overwritten

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if operator is self._operator:
            return self._results()
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.clone.default:
            self.copies.append(result)
        return result


class LaterHooks:
    paused = False  # while the gradients are asked for that the real nodes hand on, and so show to the hooks

    def run(self, hooks: Hooks, index: int, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
        if self.paused or (gradient := grads[index]) is None:
            return None
        for hook in list(hooks.values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        return replaced(index, gradient, grads)


def replaced(index: int, gradient: Tensor, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (*grads[:index], gradient, *grads[index + 1 :])
