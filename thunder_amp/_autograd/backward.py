"""The backward of one compilation. For each call it adds its pieces to autograd's graph, and then runs them.

Autograd carries the gradients of inputs and outputs. Whatever else passes between pieces waits in a `_Pass`, so that
it is freed at its last use; the edge between such pieces is an empty token that only orders them.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._autograd.pieces import Piece, cut
from thunder_amp._autograd.replay import Hooks, Replay
from thunder_amp._autograd.runner import Finish, Present, Runner
from thunder_amp._autograd.sources import Held, Sources
from thunder_amp._capture import Capture, OutputKind
from thunder_amp._ir import Named, Op, TensorMeta, Trace
from thunder_amp._torch.autograd import (
    HOOKS_OF_TENSOR,
    at_end_of_backward,
    backward_id,
    hooks_of,
    is_batched_or_dual,
    is_wanted,
    keeps_graph,
    place_in_graph,
)
from thunder_amp._torch.dispatch import no_autocast

Tensor = torch.Tensor


def _layout(meta: TensorMeta) -> Callable[[Tensor], Tensor]:
    """Gives a cotangent the layout that the backward was traced with."""
    strides = [getattr(stride, "example", stride) or 0 for stride in meta.strides]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    if order == sorted(order):
        return Tensor.contiguous
    back = [order.index(dim) for dim in range(len(order))]
    return lambda x: x.permute(order).contiguous().permute(back)


class _Call:
    """What the nodes of one call share. It must not lead back to them: nothing could collect that cycle."""

    __slots__ = ("backward", "late", "weights", "nodes", "outputs", "hooks", "passes")

    def __init__(self, backward: "Backward", late: list[Any], weights: list[Any]) -> None:
        self.backward, self.late, self.weights = backward, late, weights
        self.nodes: list[weakref.ref[Any]] = []
        self.outputs: dict[int, weakref.ref[Tensor]] = {}
        self.hooks: dict[int, weakref.ref[Hooks]] = {}  # of outputs that the function hooks; they outlive the tensor
        self.passes: dict[int, _Pass | _EagerPass] = {}  # by the id of the running backward


class _Node:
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


def _take_saved(ctx: Any) -> tuple[list[Any], list[Any]]:
    if not ctx.node.holds_memory:  # then it may run again after a backward that freed the graph, as in eager
        return [], ctx.objects
    return list(ctx.saved_tensors), ctx.objects


class _Pass:
    """One run of autograd's engine through the nodes of one call."""

    def __init__(self, backward: "Backward") -> None:
        self._readers = backward.readers
        self._waiting: dict[str, list[Any]] = {}  # each value, and how many pieces have yet to take it
        self._ran: dict[Runner, Present] = {}
        backward.last_ran = self._ran

    def _send(self, name: str, value: Any) -> None:
        if value is not None and name in self._readers:
            self._waiting[name] = [value, self._readers[name]]

    def _receive(self, name: str) -> Any:
        if (entry := self._waiting.get(name)) is None:
            return None
        entry[1] -= 1
        if not entry[1]:
            del self._waiting[name]
        return entry[0]

    def run(self, ctx: Any, cotangent: Tensor | None) -> Sequence[Tensor | None]:
        node: _Node = ctx.node
        if cotangent is not None:
            self._send(node.cotangent, node.lay_out(cotangent))
        tensors, objects = _take_saved(ctx)
        if not keeps_graph():
            ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
            ctx.held = None
            ctx.objects = [] if node.holds_memory else objects
        if self._waiting.keys().isdisjoint(node.piece.received) or not (node.piece.ops or node.piece.targets):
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
        inputs += [late[index] for index in piece.late]
        inputs += map(self._receive, piece.received)
        with no_autocast():
            results: Sequence[Any] = runner.finished(present)[1](inputs)
        for name, value in zip(piece.sent, results[len(piece.targets) :], strict=True):
            self._send(name, value)
        return results[: len(piece.targets)]


class _EagerPass:
    """A run whose gradients must have a history, or that kernels cannot read: a replay of the forward serves it."""

    def __init__(self, call: _Call) -> None:
        self._backward = call.backward
        self._cotangents: dict[int, Tensor] = {}
        self._gradients: dict[frozenset[int], dict[int, Tensor | None]] = {}
        self._errors: dict[_Node, RuntimeError] = {}
        self._wanted: set[int] = set()
        self._replay = self._build(call)

    def _build(self, call: _Call) -> Replay:
        saved: dict[int, Any] = {}
        held: Held | None = None
        for ctx in filter(None, (ref() for ref in call.nodes)):
            try:
                tensors, objects = _take_saved(ctx)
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
        replay = self._backward.sources.replay(held, saved, outputs, call.late)
        hooks = {index: getattr(x, HOOKS_OF_TENSOR) for index, x in outputs.items()}
        for index, found in (hooks | {index: ref() for index, ref in call.hooks.items()}).items():
            if found:
                replay.add_hooks(index, found)
        return replay

    def run(self, ctx: Any, cotangent: Tensor | None) -> Sequence[Tensor | None]:
        piece = ctx.node.piece
        if ctx.node in self._errors:
            raise self._errors[ctx.node]
        if cotangent is not None:
            self._cotangents[piece.node_of] = cotangent
        if self._wanted.isdisjoint(piece.targets):
            return ()
        if piece.outputs not in self._gradients:  # for all the buckets at once
            alike = [node.piece for node in self._backward.nodes if node.piece.outputs == piece.outputs]
            targets = [target for other in alike for target in other.targets if target in self._wanted]
            cotangents = {index: x for index, x in self._cotangents.items() if index in piece.outputs}
            self._gradients[piece.outputs] = self._replay.gradients(cotangents, targets)
        return [self._gradients[piece.outputs].pop(target, None) for target in piece.targets]


class ThunderFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[_Node, _Call, Sequence[Any], Held, Tensor], *edges: Tensor) -> Tensor:
        node, call, saved, ctx.held, result = state
        ctx.node, ctx.call = node, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[saved[index] for index in node.tensors])
        ctx.objects = [saved[index] for index in node.objects]
        call.nodes.append(weakref.ref(ctx))
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        gradients = (call.passes.get(backward_id()) or call.backward.start(call, cotangent)).run(ctx, cotangent)
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))


class Backward:
    def __init__(self, capture: Capture, forward: Trace, lowered: Trace, lookups: Sequence[Op], finish: Finish) -> None:
        """`lowered` takes what `forward` saves. `lookups` are the forward's ops that ask the weight cache."""
        self._lowered, saved = lowered, forward.results[1]
        pieces = cut(lowered, capture, len(saved))
        runners = {part: Runner(part, finish) for piece in pieces for part in (*piece.shared, piece)}
        self._runners = list(runners.values())
        differentiable = [index for index, kind in enumerate(capture.output_kinds) if kind.has_cotangent]
        cotangents: dict[int | None, Named] = dict(zip(differentiable, lowered.args[len(saved) :], strict=False))
        self.nodes = [
            _Node(piece, [runners[part] for part in (*piece.shared, piece)], cotangents.get(piece.node_of))
            for piece in pieces
        ]
        self.readers = Counter(name for piece in pieces for name in piece.received)
        self.sources = Sources(capture, forward)
        self.last_ran: dict[Runner, Present] | None = None
        self._first_output = len(capture.forward.args)
        self._overwritten = {self._first_output + place: index for index, place in capture.cloned_inputs.items()}
        self._token_like = differentiable[0]
        self._leaves = [index for index, kind in enumerate(capture.output_kinds) if kind is OutputKind.LEAF]
        self._with_history = [*differentiable, *self._leaves]
        self._hooked = [index for index in capture.script.hooked if index in differentiable]
        positions = {x.name: index for index, x in enumerate(capture.forward.args)}
        self._lookups = [(op.target, [positions[x.name] for x in op.args]) for op in lookups]
        self._link(capture)

    def _link(self, capture: Capture) -> None:
        first_token = self._first_output + len(capture.output_kinds)
        places = {}
        for index, node in enumerate(self.nodes):
            output = node.piece.node_of
            places[node.piece] = node.place = first_token + index if output is None else self._first_output + output
        for node in self.nodes:
            node.edges += [places[follower] for follower in node.piece.followers]
        # Autograd visits an input even if a custom backward gives it None, and DDP counts on that.
        self.nodes[-1].edges += [index for index in capture.reached_inputs if self._lowered.results[index] is None]

    def attach(
        self, inputs: Sequence[Any], outputs: list[Any], saved: Sequence[Any], held: Held, late: list[Any]
    ) -> list[Any]:
        """Gives the outputs their history. Grad mode must be on."""
        weights = [(lookup, [inputs[position] for position in positions]) for lookup, positions in self._lookups]
        call = _Call(self, late, weights)
        for index in self._leaves:
            outputs[index].requires_grad_()
        ends: list[Any] = [*inputs, *outputs, *[None] * len(self.nodes)]
        for index in self._overwritten.values():
            ends[index] = place_in_graph(ends[index]) if ends[index].requires_grad else None
        # The engine prefers the node that was made last.
        for node in reversed(self.nodes):
            result = ends[node.place]
            if result is None:
                result = outputs[self._token_like].new_empty(0)
            # A result requires grad even if no gradient comes of it.
            edges = [ends[place] for place in node.edges] or [result.new_empty(0, requires_grad=True)]
            ends[node.place] = ThunderFunction.apply((node, call, saved, held, result), *edges)
            if node.place in self._overwritten:  # the rest of the function went on from the caller's tensor
                ends[node.place] = inputs[self._overwritten[node.place]].copy_(ends[node.place])
        outputs = ends[self._first_output : self._first_output + len(outputs)]
        for index in self._with_history:
            call.outputs[index] = weakref.ref(outputs[index])
        for index in self._hooked:
            call.hooks[index] = weakref.ref(hooks_of(outputs[index]))
        return outputs

    def start(self, call: _Call, cotangent: Tensor | None) -> _Pass | _EagerPass:
        """The engine has reached the first of a call's nodes."""
        for lookup, weights in call.weights:
            lookup.before_backward(weights)
        is_eager = torch.is_grad_enabled() or (cotangent is not None and is_batched_or_dual(cotangent))
        started = _EagerPass(call) if is_eager else _Pass(self)
        if len(self.nodes) > 1:
            call.passes[backward_id()] = started
            at_end_of_backward(functools.partial(call.passes.__delitem__, backward_id()))
        return started

    def traces(self) -> list[Any]:
        """Those of the last backward that ran; before any has, those for gradients of all outputs."""
        ran = self.last_ran or {runner: (True,) * len(runner.piece.received) for runner in self._runners}
        steps = [runner.finished(present)[0] for runner, present in ran.items()]
        if len(self._runners) == 1:
            return list(steps[0][1:])
        lines = []
        for number, piece in enumerate(steps):
            take, *ops = piece[-1].bound_symbols[:-1]
            lines += [take.from_bsym(header=f"Piece {number}"), *ops]
        return [self._lowered.derive(f"Cutting into {len(steps)} pieces, each finished by itself", lines)]
