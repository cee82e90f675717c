"""What autograd's nodes know: of their piece, of the compilation, and of the call that made them."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._autograd.pieces import Piece
from thunder_amp._autograd.replay import Meetings, Sources
from thunder_amp._autograd.runner import CompileKernels, Present, Runner
from thunder_amp._ir import Named, TensorMeta

Tensor = torch.Tensor


def _layout(meta: TensorMeta) -> Callable[[Tensor], Tensor]:
    """Gives a cotangent the layout that the backward was traced with."""
    strides = [getattr(stride, "example", stride) or 0 for stride in meta.strides]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    if order == sorted(order):
        return Tensor.contiguous
    back = [order.index(dim) for dim in range(len(order))]
    return lambda x: x.permute(order).contiguous().permute(back)


class Node:
    """What is known of a piece's autograd node before any call."""

    def __init__(self, piece: Piece, runners: list[Runner], cotangent: Named | None) -> None:
        self.piece, self.runners = piece, runners  # the last is the piece's own
        self.tensors = [index for runner in runners for index in runner.tensors]
        self.objects = [index for runner in runners for index in runner.objects]
        self.holds_memory = any(runner.holds_memory for runner in runners)
        self.edges = list(piece.targets)  # places among the inputs, the outputs and then the tokens
        self.place = 0  # that of its own result
        if cotangent is not None:
            self.cotangent, self.lay_out = cotangent.name, _layout(cotangent.meta)


@dataclass
class NodeGraph:
    """The nodes of one compilation, in the order in which they should run."""

    nodes: list[Node]
    readers: Counter[str]  # how many pieces receive each value
    sources: Sources
    compile_kernels: CompileKernels
    readings: int | None  # their place among a call's late objects
    last_ran: dict[Runner, Present] | None = None  # None stands for all, with all their gradients

    @functools.cached_property
    def is_one_piece(self) -> bool:
        """And that takes the cotangent."""
        return len(self.nodes) == 1 and len(self.nodes[0].runners) == len(self.nodes[0].piece.received) == 1


class CallState:
    """What the nodes of one call share. It must not lead back to them: nothing could collect that cycle."""

    __slots__ = ("graph", "late", "weights", "nodes", "outputs", "places", "meetings", "runs")

    def __init__(self, graph: NodeGraph, late: list[Any], weights: list[Any]) -> None:
        self.graph, self.late, self.weights = graph, late, weights
        self.nodes: list[weakref.ref[Any]] = []
        self.outputs: dict[int, weakref.ref[Tensor]] = {}
        self.places: dict[int, weakref.ref[Tensor]] = {}  # in the graph, of outputs that the function hooks
        self.meetings: Meetings | None = None  # from the first replay on
        self.runs: dict[int, weakref.ref[Any]] = {}  # by the id of the running backward


def saved_by_node(ctx: Any) -> tuple[list[Any], list[Any]]:
    if not ctx.node.holds_memory:  # then it may run again after a backward that freed the graph, as in eager
        return [], ctx.objects
    return list(ctx.saved_tensors), ctx.objects
