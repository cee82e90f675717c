"""Cuts a backward trace into the pieces that become autograd nodes: by group, and within a group by bucket."""

import graphlib
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from thunder_amp._autograd.buckets import Buckets
from thunder_amp._autograd.grouping import Grouping, Outputs, needs
from thunder_amp._capture import Capture
from thunder_amp._ir import Named, Number, Op, Storages, Trace, Value

# Autograd holds a cotangent until its node returns. One of this size gets a node that only hands it on.
_LARGE_COTANGENT = 4 << 20


@dataclass(eq=False)
class Piece:
    """`trace(*saved, *late, *received)` returns `(*gradients, *sent)`."""

    outputs: Outputs  # those whose gradients make it run
    ops: list[Op]
    node_of: int | None = None  # the output whose `grad_fn` it is
    trace: Trace = field(init=False)
    saved: list[int] = field(default_factory=list)  # places among the saved values
    late: list[int] = field(default_factory=list)
    received: list[str] = field(default_factory=list)  # from other pieces, or a cotangent
    gradients: list[str] = field(default_factory=list)  # those of them that come from a cotangent
    targets: list[int] = field(default_factory=list)  # of its gradients: places among the inputs and then the outputs
    visited: list[int] = field(default_factory=list)  # such places that its output leads to by None alone
    sent: list[str] = field(default_factory=list)
    followers: list["Piece"] = field(default_factory=list)  # the pieces that must wait for it
    # A checkpoint's recomputation that other pieces need too. It is no node: the first that needs it runs it.
    shared: list["Piece"] = field(default_factory=list)


class _Cutter:
    def __init__(self, forward: Trace, backward: Trace, order: Sequence[Op], capture: Capture) -> None:
        self._backward, self._capture, self._storages = backward, capture, Storages(backward)
        self._forward_storages = Storages(forward)
        self._saved = backward.args[: len(forward.results[1])]
        self._grouping = grouping = Grouping(backward, capture, len(self._saved))
        self._late = backward.args[len(self._saved) + len(grouping.cotangents) :]
        self._cotangents = {x.name for x in grouping.cotangents.values()}
        gradients = zip(capture.forward.args, backward.results, strict=False)
        of_weights = [grad for x, grad in gradients if grad is not None and x.name in capture.weights]
        buckets = Buckets({grad.name: grad.meta.nbytes for grad in of_weights}, grouping.readers)
        places = {op: place for place, op in enumerate(order)}
        self._chains = {
            outputs: self._chain(outputs, buckets.split(sorted(ops, key=places.__getitem__)))
            for outputs, ops in grouping.groups.items()
        }
        self._nodes = [piece for chain in self._chains.values() for piece in chain]
        self._node_of = {piece.node_of: piece for piece in self._nodes if piece.node_of is not None}
        self._makers = {grouping.cotangents[index].name: piece for index, piece in self._node_of.items()}
        self._writers: dict[str, Piece] = {}  # who last wrote in place into each memory

    def _chain(self, outputs: Outputs, buckets: list[list[Op]]) -> list[Piece]:
        chain = [Piece(outputs, bucket) for bucket in buckets]
        if len(outputs) == 1:
            (index,) = outputs
            if buckets[0] and self._grouping.cotangents[index].meta.nbytes >= _LARGE_COTANGENT:
                chain.insert(0, Piece(outputs, []))
            chain[0].node_of = index
        for piece, follower in zip(chain, chain[1:], strict=False):
            piece.followers.append(follower)
        return chain

    def cut(self) -> list[Piece]:
        pieces = [*(Piece(frozenset(), ops) for ops in self._grouping.shared), *self._nodes]
        piece_of = {op: piece for piece in pieces for op in piece.ops}
        for op in self._grouping.ops:
            self._connect(piece_of[op], needs(op))
            self._makers.update(dict.fromkeys(op.writes, piece_of[op]))
            self._writers.update(dict.fromkeys(map(self._storages.base, op.mutates), piece_of[op]))
        memory_read = {piece: set(map(self._forward_storages.base, self._closure(piece, [])[1])) for piece in pieces}
        for target, gradient in enumerate(self._backward.results):
            if gradient is not None:
                piece = self._deliverer(target, gradient, memory_read)
                piece.targets.append(target)
                self._connect(piece, [gradient.name])
        self._visit_the_rest()
        for piece in pieces:
            self._write_trace(piece)
        return self._in_order()

    def _visit_the_rest(self) -> None:
        """Autograd goes on past a None: DDP waits for that, and a custom backward further on runs on zeros."""
        served = {target: piece.outputs for piece in self._nodes for target in piece.targets}
        for target, outputs in enumerate(self._capture.reached_from):
            for output in sorted(outputs - served.get(target, frozenset())):
                self._node_of[output].visited.append(target)

    def _deliverer(self, target: int, gradient: Value, memory_read: dict[Piece, set[str]]) -> Piece:
        """The piece that completes a gradient, or a later one that still reads the input: a hook may update that."""
        inputs = self._capture.forward.args
        chain = self._chains.get(self._grouping.outputs_behind(gradient.name), self._nodes)
        makers = self._makers.get(gradient.name), self._writers.get(self._storages.base(gradient.name))
        if not any(piece in makers for piece in chain):
            return chain[-1]
        name = inputs[target].name if target < len(inputs) else None
        return next(piece for piece in reversed(chain) if piece in makers or name in memory_read[piece])

    def _connect(self, piece: Piece, names: Iterable[str]) -> None:
        for name in names:
            maker, is_cotangent = self._makers.get(name), name in self._cotangents
            if maker is not None and (maker is not piece or is_cotangent) and name not in piece.received:
                piece.received.append(name)
                if not is_cotangent and name not in maker.sent:
                    maker.sent.append(name)
            for earlier in (maker, self._writers.get(self._storages.base(name))):
                if earlier is None or earlier is piece:
                    continue
                if earlier.outputs and piece not in earlier.followers:
                    earlier.followers.append(piece)
                elif not earlier.outputs and earlier not in piece.shared:
                    piece.shared.append(earlier)

    def _closure(self, piece: Piece, results: list[Named]) -> tuple[set[Op], set[str]]:
        """Its ops with the repeatable ones that they need, and all that those read."""
        ops, needed = set(piece.ops), {name for op in piece.ops for name in needs(op)} | {x.name for x in results}
        for name, op in reversed(self._grouping.repeatable.items()):
            if name in needed:
                ops.add(op)
                needed.update(needs(op))
        return ops, needed

    def _write_trace(self, piece: Piece) -> None:
        backward = self._backward
        results = [*(backward.results[target] for target in piece.targets), *(backward.values[x] for x in piece.sent)]
        own, needed = self._closure(piece, results)
        saved = [index for index, x in enumerate(self._saved) if x.name in needed or isinstance(x, Number)]
        piece.saved = sorted(saved, key=lambda index: not isinstance(self._saved[index], Value))
        piece.late = [index for index, x in enumerate(self._late) if x.name in needed]
        inputs: list[Named] = [*(self._saved[i] for i in piece.saved), *(self._late[i] for i in piece.late)]
        inputs += [backward.values[name] for name in piece.received]
        piece.gradients = list(filter(self._grouping.outputs_behind, piece.received))
        ops = [op for op in backward.ops if op in own]
        piece.trace = backward.derive("Cutting into autograd nodes", ops, tuple(results), inputs)

    def _in_order(self) -> list[Piece]:
        """As near to the trace's order as the pieces' dependence on each other allows."""
        nodes, position = self._nodes, self._grouping.position
        sorter: graphlib.TopologicalSorter[Piece] = graphlib.TopologicalSorter(dict.fromkeys(nodes, ()))
        first_output = len(self._capture.forward.args)
        for piece in nodes:
            reached = [self._node_of.get(target - first_output) for target in (*piece.targets, *piece.visited)]
            for follower in filter(None, (*piece.followers, *reached)):
                sorter.add(follower, piece)
        sorter.prepare()
        ready: list[tuple[int, int, Piece]] = []
        ordered = []
        while sorter.is_active():
            for piece in sorter.get_ready():
                heapq.heappush(ready, (position[piece.ops[0]] if piece.ops else -1, nodes.index(piece), piece))
            ordered.append(heapq.heappop(ready)[2])
            sorter.done(ordered[-1])
        return ordered


def cut(forward: Trace, backward: Trace, order: Sequence[Op], capture: Capture) -> list[Piece]:
    """Needs the lowered backward of `forward`. Gives the pieces that are nodes, in running order."""
    return _Cutter(forward, backward, order, capture).cut()
