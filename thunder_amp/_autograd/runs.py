"""One run of autograd's engine through the nodes of one call."""

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._autograd.forecast import prepare
from thunder_amp._autograd.nodes import CallState, Node, NodeGraph, saved_by_node
from thunder_amp._autograd.replay import Held, Meetings, Replay
from thunder_amp._autograd.runner import Present, Runner
from thunder_amp._errors import FallbackWarning
from thunder_amp._torch.autograd import (
    at_end_of_backward,
    backward_id,
    edge_finder,
    is_batched_or_dual,
    is_wanted,
    keeps_graph,
)
from thunder_amp._torch.dispatch import no_autocast
from thunder_amp._torch.dynamo import hidden_from_dynamo

Tensor = torch.Tensor


class CompiledRun:
    """Autograd carries only the gradients of inputs and outputs. What else passes between pieces waits here.

    So it is freed at its last use, whereas autograd holds a node's arguments until the node returns.
    """

    def __init__(self, graph: NodeGraph) -> None:
        self._graph, self._readers = graph, graph.readers
        self._waiting: dict[str, Any] = {}
        self._readers_left: dict[str, int] = {}  # how many pieces have yet to take each waiting value
        self._reached: set[int | None] = set()  # the outputs whose nodes have run
        self._ran: dict[Runner, Present] = {}
        graph.last_ran = self._ran

    def _send(self, name: str, value: Any) -> None:
        if value is not None and name in self._readers:
            self._waiting[name], self._readers_left[name] = value, self._readers[name]

    def _receive(self, name: str) -> Any:
        if name not in self._waiting:
            return None
        left = self._readers_left[name] = self._readers_left[name] - 1
        return self._waiting[name] if left else self._waiting.pop(name)

    def run(self, ctx: Any, cotangent: Tensor | None) -> Sequence[Tensor | None]:
        node: Node = ctx.node
        self._reached.add(node.piece.node_of)
        if cotangent is not None:
            # A sparse one gets a replay only if it is the run's first.
            self._send(node.cotangent, node.lay_out(cotangent.to_dense() if cotangent.is_sparse else cotangent))
        tensors, objects = _take_saved(ctx)
        if self._reached.isdisjoint(node.piece.outputs) or not (node.piece.ops or node.piece.targets):
            return ()
        gradients: Sequence[Tensor | None] = ()
        for runner in node.runners:
            inputs = tensors[: len(runner.tensors)] + objects[: len(runner.objects)]
            tensors, objects = tensors[len(runner.tensors) :], objects[len(runner.objects) :]
            if runner not in self._ran:
                gradients = self._run_piece(runner, inputs, ctx.call.late)
        return gradients

    def _run_piece(self, runner: Runner, inputs: list[Any], late: list[Any]) -> Sequence[Tensor | None]:
        piece = runner.piece
        present = self._ran[runner] = tuple([name in self._waiting for name in piece.received])
        run = runner.ready.get(present) or prepare(self._graph, runner, self._waiting)
        inputs += [late[index] for index in piece.late]
        inputs += map(self._receive, piece.received)
        with no_autocast():
            results: Sequence[Any] = run(inputs)
        for name, value in zip(piece.sent, results[len(piece.targets) :], strict=True):
            self._send(name, value)
        return results[: len(piece.targets)]


def _take_saved(ctx: Any) -> tuple[list[Any], list[Any]]:
    saved = saved_by_node(ctx)
    if not keeps_graph():
        ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
        ctx.held = None
        if ctx.node.holds_memory:
            ctx.objects = []
    return saved


def _run_alone(ctx: Any, cotangent: Tensor) -> Sequence[Tensor | None]:
    """The usual run, through one piece that has its cotangent. It needs none of CompiledRun's bookkeeping."""
    node, call = ctx.node, ctx.call
    inputs, objects = _take_saved(ctx)
    inputs += objects
    if node.piece.late:
        inputs += [call.late[index] for index in node.piece.late]
    inputs.append(node.lay_out(cotangent))
    call.graph.last_ran, runner = None, node.runners[0]
    run = runner.ready.get((True,)) or prepare(call.graph, runner, runner.piece.received)
    with no_autocast():
        gradients: Sequence[Tensor | None] = run(inputs)
    return gradients


class ReplayRun:
    """A run whose gradients must have a history, or that kernels cannot read: a replay of the forward serves it."""

    def __init__(self, call: CallState) -> None:
        self._graph = call.graph
        self._cotangents: dict[int, Tensor | None] = {}
        self._gradients: dict[frozenset[int], dict[int, Tensor | None]] = {}
        self._errors: dict[Node, RuntimeError] = {}
        self._wanted: set[int] = set()
        self._replay = self._build(call)

    def _build(self, call: CallState) -> Replay:
        saved: dict[int, Any] = {}
        held: Held | None = None
        nodes = [ctx for ref in call.nodes if (ctx := ref()) is not None]
        for ctx in nodes:
            try:
                tensors, objects = saved_by_node(ctx)
            except RuntimeError as error:  # which matters only if this backward gets there
                self._errors[ctx.node] = error
                continue
            saved.update(zip((*ctx.node.tensors, *ctx.node.objects), (*tensors, *objects), strict=True))
            held = held or ctx.held
            edges = zip(ctx.node.piece.targets, ctx.next_functions, strict=False)
            self._wanted.update(target for target, (earlier, _) in edges if is_wanted(earlier))
        if held is None:
            raise next(iter(self._errors.values()), RuntimeError("Trying to backward through the graph a second time."))
        outputs = {index: x for index, ref in call.outputs.items() if (x := ref()) is not None}
        # The caller may have written into one since.
        outputs = {index: x for index, x in outputs.items() if x.is_leaf or getattr(x.grad_fn, "call", None) is call}
        places = {index: x for index, ref in call.places.items() if (x := ref()) is not None}
        call.meetings = call.meetings or Meetings(call.nodes)
        replay = self._graph.sources.replay(held, saved, places | outputs, call.late, call.meetings)
        for ctx in nodes:
            if (output := ctx.node.piece.node_of) is not None:
                replay.join(output, edge_finder(ctx, outputs.get(output)))
        return replay

    def run(self, ctx: Any, cotangent: Tensor | None) -> Sequence[Tensor | None]:
        piece = ctx.node.piece
        if ctx.node in self._errors:
            raise self._errors[ctx.node]
        if piece.node_of is not None:
            self._cotangents[piece.node_of] = cotangent
        if self._wanted.isdisjoint(piece.targets):
            return ()
        if piece.outputs not in self._gradients:  # for all the buckets at once
            alike = [node.piece for node in self._graph.nodes if node.piece.outputs == piece.outputs]
            targets = [target for other in alike for target in other.targets if target in self._wanted]
            cotangents = {index: x for index, x in self._cotangents.items() if index in piece.outputs}
            self._gradients[piece.outputs] = self._replay.gradients(cotangents, targets)
        return [self._gradients[piece.outputs].pop(target, None) for target in piece.targets]


def _is_outdated(call: CallState) -> bool:
    """Whether a custom backward would now read other values than it was traced with. A replay runs its Python."""
    if call.graph.readings is None or (changed := call.late[call.graph.readings].changed()) is None:
        return False
    message = f"A backward runs unfused, since a custom Function reads {changed}, which has changed since the forward."
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return True


@hidden_from_dynamo
def _end_run(call: CallState, backward: int, run: CompiledRun | ReplayRun) -> None:
    """The engine owns `run` through this callback, so a backward that raises, and never gets here, frees it too."""
    del call.runs[backward]


def run_node(ctx: Any, cotangent: Tensor | None) -> Sequence[Tensor | None]:
    """In the run of the running backward, which starts at the first node that the engine reaches."""
    call: CallState = ctx.call
    current: CompiledRun | ReplayRun | None = None
    if call.runs and (reference := call.runs.get(backward_id())) is not None:
        current = reference()
    if current is None:
        for lookup, weights in call.weights:
            lookup.before_backward(weights)
        is_unreadable = cotangent is not None and (cotangent.is_sparse or is_batched_or_dual(cotangent))
        needs_replay = is_unreadable or torch.is_grad_enabled()
        if needs_replay or (call.meetings is not None and call.meetings.current()) or _is_outdated(call):
            current = ReplayRun(call)
        elif call.graph.is_one_piece and cotangent is not None:
            return _run_alone(ctx, cotangent)
        else:
            current = CompiledRun(call.graph)
        if len(call.graph.nodes) > 1:
            call.runs[backward_id()] = weakref.ref(current)
            at_end_of_backward(functools.partial(_end_run, call, backward_id(), current))
    return current.run(ctx, cotangent)
