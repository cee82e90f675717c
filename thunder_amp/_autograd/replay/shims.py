"""The small Functions, modes and hooks with which a replay steers autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from thunder_amp._autograd.replay.meetings import COMPILED, Grads, Meeting, Meetings
from thunder_amp._torch.autograd import run_engine, zero_gradient
from thunder_amp._torch.dispatch import TorchDispatchMode
from thunder_amp._torch.dynamo import hidden_from_dynamo

Tensor = torch.Tensor


class Attach(torch.autograd.Function):
    """Gives a tensor that has no history that of another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0]

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class Divert(torch.autograd.Function):
    """Stands before the op that makes an output. What that op's node puts in `diverted` goes to the real output."""

    @staticmethod
    def forward(ctx: Any, argument: Tensor, output: Tensor, diverted: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.diverted = diverted
        return argument.detach()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        return grad, ctx.diverted.pop() if ctx.diverted else None, None


class Steering:
    """What the nodes of a replay do differently in later backwards, which reach them by the values that they saved."""

    def __init__(self, meetings: Meetings, has_hooks: bool) -> None:
        self.meetings = meetings
        self._has_hooks = has_hooks  # which must not get None where eager gives them a tensor
        self.serving: dict[int, Meeting] | None = None  # set while the replay works for the compiled nodes

    @hidden_from_dynamo
    def divert(self, diverted: list[Tensor], index: int, grads: Grads) -> Grads | None:
        if self.serving is not None or (gradient := grads[index]) is None:
            return None
        diverted[:] = [gradient]
        return replaced(index, torch.zeros_like(gradient) if self._has_hooks else None, grads)

    @hidden_from_dynamo
    def show_to_hooks(self, find_output: Callable[[], GradientEdge | None], index: int, grads: Grads) -> Grads | None:
        """For a gradient that cannot be sent through the real output's node. Asking for it there runs the hooks."""
        if self.serving is not None or (gradient := grads[index]) is None:
            return None
        if (output := find_output()) is None:
            return None
        asked = run_engine(
            (output,), (gradient,), True, torch.is_grad_enabled(), (output,), True, accumulate_grad=False
        )
        return replaced(index, asked[0], grads)

    def function(self, number: int, backward: Callable[..., Any]) -> Any:
        """A Function with a user's backward. Its forward is done: `prepare` fills the context and gives the results."""

        class Replayed(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: Any) -> Any:
                self.meetings.copies[number].add(ctx)
                return Replayed.prepare(ctx)

            @staticmethod
            @hidden_from_dynamo
            def backward(ctx: Any, *grads: Tensor | None) -> Any:
                meetings, copy = (
                    (self.meetings.current(), id(ctx)) if self.serving is None else (self.serving, COMPILED)
                )
                whole = meetings[number].arrive(copy, grads) if number in meetings else grads
                if whole is not None:
                    return backward(ctx, *whole)
                edges = [GradientEdge(*edge) for edge in ctx.next_functions]
                return tuple(zero_gradient(edge) if edge.node and self._has_hooks else None for edge in edges)

            prepare: Callable[[Any], Any]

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


def replaced(index: int, gradient: Tensor | None, grads: Grads) -> tuple[Tensor | None, ...]:
    return (*grads[:index], gradient, *grads[index + 1 :])
