"""The backward of one compilation. For each call it adds its pieces to autograd's graph."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._autograd.nodes import CallState, Node, NodeGraph
from thunder_amp._autograd.pieces import cut
from thunder_amp._autograd.replay import Held, Sources
from thunder_amp._autograd.runner import CompileKernels, Finish, Runner
from thunder_amp._autograd.runs import run_node
from thunder_amp._capture import Capture, OutputKind
from thunder_amp._ir import Named, Op, Trace
from thunder_amp._torch.autograd import direct_apply, place_in_graph
from thunder_amp._torch.dynamo import hidden_from_dynamo

Tensor = torch.Tensor


class ThunderFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Node, CallState, Sequence[Any], Held, Tensor], *edges: Tensor) -> Tensor:
        node, call, saved, ctx.held, result = state
        ctx.node, ctx.call = node, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[saved[index] for index in node.tensors])
        ctx.objects = [saved[index] for index in node.objects]
        call.nodes.append(weakref.ref(ctx))
        return result

    @staticmethod
    @hidden_from_dynamo  # `backward()` may be called inside a function under torch.compile
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = run_node(ctx, cotangent)
        return None, *gradients, *(None,) * ((len(ctx.node.edges) or 1) - len(gradients))


_add_node = direct_apply(ThunderFunction)


class CompiledBackward:
    def __init__(
        self,
        capture: Capture,
        forward: Trace,
        lowered: Trace,
        order: Sequence[Op],
        lookups: Sequence[Op],
        finish: Finish,
        compile_kernels: CompileKernels,
    ) -> None:
        """`lowered` takes what `forward` saves, and `order` has its ops as kernels will run them.

        `lookups` are the forward's ops that ask the weight cache.
        """
        self._lowered, saved = lowered, forward.results[1]
        pieces = cut(forward, lowered, order, capture)
        runners = {part: Runner(part, finish) for piece in pieces for part in (*piece.shared, piece)}
        self._runners = list(runners.values())
        differentiable = [index for index, kind in enumerate(capture.output_kinds) if kind.has_cotangent]
        cotangents: dict[int | None, Named] = dict(zip(differentiable, lowered.args[len(saved) :], strict=False))
        self._nodes = [
            Node(piece, [runners[part] for part in (*piece.shared, piece)], cotangents.get(piece.node_of))
            for piece in pieces
        ]
        self.sources = Sources(capture, forward)
        readers = Counter(name for piece in pieces for name in piece.received)
        self._graph = NodeGraph(self._nodes, readers, self.sources, compile_kernels, capture.readings)
        self._read_late = [index for index, x in enumerate(saved) if x.name in capture.read_late]
        self._first_output = len(capture.forward.args)
        self._overwritten = {self._first_output + place: index for index, place in capture.cloned_inputs.items()}
        self._token_like = differentiable[0]
        self._leaves = [index for index, kind in enumerate(capture.output_kinds) if kind is OutputKind.LEAF]
        self._with_history = [*differentiable, *self._leaves]
        self._hooked = {
            index: {node for node in self._nodes if self._first_output + index in node.piece.targets}
            for index in capture.script.hooked
            if index in differentiable
        }
        positions = {x.name: index for index, x in enumerate(capture.forward.args)}
        self._lookups = [(op.target, [positions[x.name] for x in op.args]) for op in lookups]
        self._link(capture)

    def _link(self, capture: Capture) -> None:
        """Between pieces, an edge is an empty token that only orders them."""
        first_token = self._first_output + len(capture.output_kinds)
        places = {}
        for index, node in enumerate(self._nodes):
            output = node.piece.node_of
            places[node.piece] = node.place = first_token + index if output is None else self._first_output + output
        for node in self._nodes:
            node.edges += [*(places[follower] for follower in node.piece.followers), *node.piece.visited]

    def attach(
        self, inputs: Sequence[Any], outputs: list[Any], saved: Sequence[Any], held: Held, late: list[Any]
    ) -> list[Any]:
        """Gives the outputs their history. Grad mode must be on."""
        weights = [(lookup, [inputs[position] for position in positions]) for lookup, positions in self._lookups]
        call = CallState(self._graph, late, weights)
        if self._read_late:  # eager would not mind a write into these before the backward
            saved = [x.data if index in self._read_late else x for index, x in enumerate(saved)]
        for index in self._leaves:
            outputs[index].requires_grad_()
        ends: list[Any] = [*inputs, *outputs, *[None] * len(self._nodes)]
        for index in self._overwritten.values():
            ends[index] = place_in_graph(ends[index]) if ends[index].requires_grad else None
        # The engine prefers the node that was made last.
        for node in reversed(self._nodes):
            result = ends[node.place]
            if result is None:
                result = outputs[self._token_like].new_empty(0)
            # A result requires grad even if no gradient comes of it.
            edges = [ends[place] for place in node.edges] or [result.new_empty(0, requires_grad=True)]
            ends[node.place] = _add_node((node, call, saved, held, result), *edges)
            if node.place in self._overwritten:  # the rest of the function went on from the caller's tensor
                ends[node.place] = inputs[self._overwritten[node.place]].copy_(ends[node.place])
        outputs = ends[self._first_output : self._first_output + len(outputs)]
        for index in self._with_history:
            call.outputs[index] = weakref.ref(outputs[index])
        for index, users in self._hooked.items():
            # The tensor is gone by the time of a replay. The nodes that lead to it keep its place, without a cycle.
            place = place_in_graph(outputs[index])
            call.places[index] = weakref.ref(place)
            for ctx in filter(None, (ref() for ref in call.nodes)):
                if ctx.node in users:
                    vars(ctx).setdefault("places", []).append(place)
        return outputs

    def traces(self) -> list[Any]:
        """Those of the last backward that ran; before any has, those for gradients of all outputs."""
        ran = self._graph.last_ran or {runner: (True,) * len(runner.piece.received) for runner in self._runners}
        steps = [runner.finished(present).steps for runner, present in ran.items()]
        if len(self._runners) == 1:
            return list(steps[0][1:])
        lines = []
        for number, piece in enumerate(steps):
            take, *ops = piece[-1].bound_symbols[:-1]
            lines += [take.from_bsym(header=f"Piece {number}"), *ops]
        return [self._lowered.derive(f"Cutting into {len(steps)} pieces, each finished by itself", lines)]
