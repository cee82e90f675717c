"""Cuts a backward trace into the pieces that become autograd nodes.

An op belongs with the others that depend on the same outputs' cotangents. Autograd then runs a piece exactly when
eager would run its ops. A long piece is cut again after each bucket of the weights' gradients.
"""

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from thunder_amp._autograd.buckets import Buckets
from thunder_amp._capture import Capture, Flow, flat
from thunder_amp._ir import Named, Number, Op, Storages, Trace, Value

# Autograd holds a cotangent until its node returns. One of this size gets a node that only hands it on.
_LARGE_COTANGENT = 4 << 20


@dataclass(eq=False)
class Piece:
    """`trace(*saved, *late, *received)` returns `(*gradients, *sent)`."""

    outputs: frozenset[int]  # those whose gradients make it run
    ops: list[Op]
    node_of: int | None = None  # the output whose `grad_fn` it is
    trace: Trace = field(init=False)
    saved: list[int] = field(default_factory=list)  # places among the saved values
    late: list[int] = field(default_factory=list)
    received: list[str] = field(default_factory=list)  # from other pieces, or a cotangent
    targets: list[int] = field(default_factory=list)  # of its gradients: places among the inputs and then the outputs
    sent: list[str] = field(default_factory=list)
    followers: list["Piece"] = field(default_factory=list)  # the pieces that must wait for it
    # A checkpoint's recomputation that other pieces need too. It is no node: the first that needs it runs it.
    shared: list["Piece"] = field(default_factory=list)


def _needs(op: Op) -> Iterator[str]:
    """What an op reads, and the symbols in its tensors' sizes."""
    yield from op.reads
    yield from (symbol for x in op.tensors for number in x.meta.numbers for symbol in number.symbols)


def _connected(ops: list[Op], position: dict[Op, int]) -> list[list[Op]]:
    """Groups of ops that pass values to each other, or whose effects follow each other directly."""
    leader = {op: op for op in ops}

    def find(op: Op) -> Op:
        while leader[op] is not op:
            leader[op] = leader[leader[op]]
            op = leader[op]
        return op

    makers: dict[str, Op] = {}
    last_effect, previous = None, None
    for op in ops:
        if previous is not None and position[op] > position[previous] + 1:
            last_effect = None
        linked = [makers[name] for name in _needs(op) if name in makers]
        for other in [*linked, last_effect] if op.keep and last_effect else linked:
            leader[find(other)] = find(op)
        makers.update(dict.fromkeys(op.writes, op))
        last_effect, previous = op if op.keep else last_effect, op
    groups = defaultdict(list)
    for op in ops:
        groups[find(op)].append(op)
    return list(groups.values())


class _Cutter:
    def __init__(self, backward: Trace, capture: Capture, saved: int) -> None:
        self.backward, self.capture, self.storages = backward, capture, Storages(backward)
        outputs = [index for index, kind in enumerate(capture.output_kinds) if kind.has_cotangent]
        self.saved = backward.args[:saved]
        self.cotangents = dict(zip(outputs, backward.args[saved:], strict=False))
        self.late = backward.args[saved + len(outputs) :]
        self.cotangent_names = {x.name for x in self.cotangents.values()}
        self.flow = Flow(self.cotangent_names)
        self.outputs_of = {op: self._outputs(self.flow.follow(op)) for op in backward.ops}
        self.repeatable = self._repeatable()
        self.ops = [op for op in backward.ops if self.repeatable.keys().isdisjoint(op.writes)]
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.readers: dict[str, list[Op]] = defaultdict(list)
        for op in self.ops:
            for name in op.reads:
                self.readers[name].append(op)

    def _outputs(self, cotangents: frozenset[str]) -> frozenset[int]:
        return frozenset(index for index, x in self.cotangents.items() if x.name in cotangents)

    def _repeatable(self) -> dict[str, Op]:
        """Cheap work on saved values alone, by its results. Each piece does it for itself, inside its kernels."""
        available, found = {x.name for x in self.saved}, {}
        assert self.capture.backward is not None
        captured = {name for op in flat(self.capture.backward.ops) for name in op.writes}
        changed = {self.storages.base(name) for op in self.backward.ops for name in op.mutates}
        for op in self.backward.ops:
            # Passes add such work to the backward in order to save less.
            is_cheap = op.is_view or op.is_cast or captured.isdisjoint(op.writes)
            is_pure = not op.keep and changed.isdisjoint(map(self.storages.base, (*op.reads, *op.writes)))
            if is_cheap and is_pure and op.writes and available.issuperset(op.reads):
                available.update(op.writes)
                found.update(dict.fromkeys(op.writes, op))
        return found

    def _place_free_ops(self) -> list[Piece]:
        """Ops that depend on no cotangent join those that use them. Returns those that several pieces use."""
        shared = []
        for group in _connected([op for op in self.ops if not self.outputs_of[op]], self.position):
            users = [user for op in group for name in op.writes for user in self.readers.get(name, ())]
            wanted_by = {self.outputs_of[user] for user in users} - {frozenset[int]()}
            if len(wanted_by) > 1:
                shared.append(Piece(frozenset(), group))
                continue
            # An effect that nothing reads goes with the op that follows it.
            later = (self.outputs_of[op] for op in itertools.islice(self.ops, self.position[group[-1]], None))
            owner = next(filter(None, itertools.chain(wanted_by, later)), None)
            self.outputs_of.update(dict.fromkeys(group, owner or frozenset(self.cotangents)))
        return shared

    def _nodes(self) -> list[Piece]:
        groups: dict[frozenset[int], list[Op]] = {frozenset({index}): [] for index in self.cotangents}
        for op in self.ops:
            if self.outputs_of[op]:
                groups.setdefault(self.outputs_of[op], []).append(op)
        gradients = zip(self.capture.forward.args, self.backward.results, strict=False)
        of_weights = [grad for x, grad in gradients if grad is not None and x.name in self.capture.weights]
        buckets = Buckets({grad.name: grad.meta.nbytes for grad in of_weights}, self.readers)
        nodes = []
        for outputs, ops in groups.items():
            chain = [Piece(outputs, bucket) for bucket in buckets.split(ops)]
            if len(outputs) == 1:
                (index,) = outputs
                if ops and self.cotangents[index].meta.nbytes >= _LARGE_COTANGENT:
                    chain.insert(0, Piece(outputs, []))
                chain[0].node_of = index
            for piece, follower in zip(chain, chain[1:], strict=False):
                piece.followers.append(follower)
            nodes += chain
        return nodes

    def cut(self) -> list[Piece]:
        shared = self._place_free_ops()
        nodes = self._nodes()
        self.node_of = {piece.node_of: piece for piece in nodes if piece.node_of is not None}
        self.makers = {self.cotangents[index].name: piece for index, piece in self.node_of.items()}
        self.writers: dict[str, Piece] = {}  # who last wrote in place into each memory
        piece_of = {op: piece for piece in (*shared, *nodes) for op in piece.ops}
        for op in self.ops:
            self._connect(piece_of[op], _needs(op))
            self.makers.update(dict.fromkeys(op.writes, piece_of[op]))
            self.writers.update(dict.fromkeys(map(self.storages.base, op.mutates), piece_of[op]))
        for target, gradient in enumerate(self.backward.results):
            if gradient is not None:
                outputs = self._outputs(self.flow.of(gradient.name))
                last = (self.writers.get(self.storages.base(gradient.name)), self.makers.get(gradient.name))
                piece = next((x for x in last if x is not None and x.outputs == outputs and outputs), nodes[-1])
                piece.targets.append(target)
                self._connect(piece, [gradient.name])
        for piece in (*shared, *nodes):
            self._write_trace(piece)
        return self._in_order(nodes)

    def _connect(self, piece: Piece, names: Iterable[str]) -> None:
        for name in names:
            maker = self.makers.get(name)
            is_cotangent = name in self.cotangent_names
            if maker is not None and (maker is not piece or is_cotangent) and name not in piece.received:
                piece.received.append(name)
                if not is_cotangent and name not in maker.sent:
                    maker.sent.append(name)
            for earlier in (maker, self.writers.get(self.storages.base(name))):
                if earlier is None or earlier is piece:
                    continue
                if earlier.outputs and piece not in earlier.followers:
                    earlier.followers.append(piece)
                elif not earlier.outputs and earlier not in piece.shared:
                    piece.shared.append(earlier)

    def _write_trace(self, piece: Piece) -> None:
        values = self.backward.values
        results = [*(self.backward.results[target] for target in piece.targets), *(values[name] for name in piece.sent)]
        needed = {name for op in piece.ops for name in _needs(op)} | {x.name for x in results}
        own = set(piece.ops)
        for name, op in reversed(self.repeatable.items()):
            if name in needed:
                own.add(op)
                needed.update(_needs(op))
        saved = [(index, x) for index, x in enumerate(self.saved) if x.name in needed or isinstance(x, Number)]
        piece.saved = [index for index, x in sorted(saved, key=lambda pair: not isinstance(pair[1], Value))]
        piece.late = [index for index, x in enumerate(self.late) if x.name in needed]
        inputs: list[Named] = [*(self.saved[i] for i in piece.saved), *(self.late[i] for i in piece.late)]
        inputs += [values[name] for name in piece.received]
        ops = [op for op in self.backward.ops if op in own]
        piece.trace = self.backward.derive("Cutting into autograd nodes", ops, tuple(results), inputs)

    def _in_order(self, nodes: list[Piece]) -> list[Piece]:
        """As near to the trace's order as the pieces' dependence on each other allows."""
        sorter: graphlib.TopologicalSorter[Piece] = graphlib.TopologicalSorter(dict.fromkeys(nodes, ()))
        first_output = len(self.capture.forward.args)
        for piece in nodes:
            reached = [self.node_of.get(target - first_output) for target in piece.targets]
            for follower in filter(None, (*piece.followers, *reached)):
                sorter.add(follower, piece)
        sorter.prepare()
        ready: list[tuple[int, int, Piece]] = []
        ordered = []
        while sorter.is_active():
            for piece in sorter.get_ready():
                heapq.heappush(ready, (self.position[piece.ops[0]] if piece.ops else -1, nodes.index(piece), piece))
            ordered.append(heapq.heappop(ready)[2])
            sorter.done(ordered[-1])
        return ordered


def cut(backward: Trace, capture: Capture, saved: int) -> list[Piece]:
    """Needs a lowered backward with so many saved values. Gives the pieces that are nodes, in the order to run them."""
    return _Cutter(backward, capture, saved).cut()
