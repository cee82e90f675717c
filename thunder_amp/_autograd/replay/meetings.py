"""Eager runs a custom backward once, on its whole gradient. Each replay has a copy of it, as have the compiled nodes.

The copies that one backward passes therefore meet: each hands in its part, and the last runs on the sum.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._errors import UnsupportedError
from thunder_amp._torch.autograd import at_end_of_backward, backward_id, is_wanted
from thunder_amp._torch.dynamo import hidden_from_dynamo

Grads = Sequence[torch.Tensor | None]

COMPILED = 0  # stands for the compiled nodes' copy; the others go by the id of their node


class Meeting:
    def __init__(self, expected: set[int]) -> None:
        self.expected = expected
        self.parts: dict[int, Grads] = {}
        self.last: int | None = None

    def arrive(self, copy: int, grads: Grads) -> Grads | None:
        """The whole gradients for the last copy, and None for the others. The compiled one may come several times."""
        if copy not in self.expected:
            return grads
        self.parts[copy] = grads
        if self.last is None and self.expected == self.parts.keys():
            self.last = copy
        if self.last != copy:
            return None
        terms = ([x for x in parts if x is not None] for parts in zip(*self.parts.values(), strict=True))
        return [functools.reduce(torch.add, parts) if parts else None for parts in terms]


class Meetings:
    """Those of one call. Custom Functions go by their numbers."""

    def __init__(self, nodes: list[weakref.ref[Any]]) -> None:
        self._nodes = nodes
        self.copies: dict[int, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)
        self.outputs: dict[int, set[int]] = defaultdict(set)  # that lead to each Function
        self.targets: dict[int, set[int]] = defaultdict(set)  # that it leads to
        self._by_backward: dict[int, dict[int, Meeting]] = {}

    def current(self) -> dict[int, Meeting]:
        """For each Function of which the running backward passes more than one copy."""
        if backward_id() not in self._by_backward:
            expected = {number: self._expected(number) for number in self.copies}
            self._by_backward[backward_id()] = {n: Meeting(copies) for n, copies in expected.items() if len(copies) > 1}
            at_end_of_backward(functools.partial(self._end, backward_id()))
        return self._by_backward[backward_id()]

    def _expected(self, number: int) -> set[int]:
        copies = {id(node) for node in self.copies[number] if is_wanted(node)}
        if not copies:
            return copies
        alive = (ref() for ref in self._nodes)
        running = [node for node in alive if node is not None and is_wanted(node)]
        outputs = self.outputs[number].intersection(ctx.node.piece.node_of for ctx in running)
        for ctx in running:
            edges = zip(ctx.node.piece.targets, ctx.next_functions, strict=False)
            wanted = {target for target, (earlier, _) in edges if is_wanted(earlier)}
            if outputs & ctx.node.piece.outputs and wanted & self.targets[number]:
                return copies | {COMPILED}
        return copies

    @hidden_from_dynamo
    def _end(self, backward: int) -> None:
        if any(meeting.parts and meeting.last is None for meeting in self._by_backward.pop(backward).values()):
            raise UnsupportedError(
                "After create_graph=True, part of the gradient of a custom Function in a compiled function was not "
                "handed on, so the gradients are incomplete. Leave that Function uncompiled."
            )
