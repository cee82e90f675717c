"""What autograd knew of each op while the forward was recorded. A trace itself holds no history."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Op, Value, tensors_in
from thunder_amp._torch.autograd import number_of
from thunder_amp._torch.tensors import is_view, write_count

Edge = tuple[Any, int]  # an autograd node, and which of its results a tensor is
Grads = Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class View:
    """Asking a view for its node can make a new one, which must not happen below autograd. So it is asked later."""

    fake: torch.Tensor
    version: int


# Where a tensor's gradient goes. That is the tensor itself for a leaf, and None if it needs no gradient.
Ancestry = Edge | View | torch.Tensor | None


@dataclass(frozen=True)
class SeenOp:
    """One op, as autograd saw it."""

    grad_enabled: bool
    ancestries: list[Ancestry]  # of its tensor arguments


@dataclass
class TensorHook:
    """A call of `register_hook`."""

    fake: torch.Tensor
    hook: Callable[..., Any]
    handle: RemovableHandle  # of the hook that stands for it on the fake
    node: Any  # the fake's at the time
    result: int  # which of the node's it was
    late: Handle | None = None  # set if the backward trace is to call the hook


@dataclass(frozen=True)
class ModuleHooks:
    """Where the backward hooks of one call of a module hang: on a node for its arguments, and one for its results."""

    late: tuple[Handle, tuple[Handle, ...], tuple[Handle, ...]]  # the module, its hooks and its pre-hooks
    arguments: int
    on_results: bool
    is_tensor: tuple[bool, ...]  # for each of the arguments, or of the results


@dataclass
class Sealed:
    """The nodes of a reentrant checkpoint, by number. In eager, nothing outside leads to them but by its results."""

    nodes: range
    results: set[Edge]

    def is_broken_by(self, edges: Iterable[Edge]) -> bool:
        return any(self.holds(edge[0]) and edge not in self.results for edge in edges)

    def holds(self, node: Any) -> bool:
        return node is not None and number_of(node) in self.nodes


class History:
    def __init__(self) -> None:
        self.uses: dict[Op, SeenOp] = {}
        self.names: dict[Edge, Value] = {}  # also of tensors that have since been written into
        self.sees_none: set[Any] = set()  # the nodes of custom Functions that asked for None in place of zeros
        self._resolved: set[str] = set()  # the copies that resolve a lazy conjugation or negation
        self.hooks: list[TensorHook] = []
        self.sealed: list[Sealed] = []
        self.module_hooks: dict[Any, ModuleHooks] = {}  # by node
        self.saved: dict[Any, Any] = {}  # by a custom Function's node; a checkpoint keeps the node itself from knowing

    def note(self, op: Op, arguments: Any) -> None:
        """`arguments` are the fakes that `op` was called with."""
        fakes = tensors_in(arguments)
        values = [x for x in op.inputs if isinstance(x, Value)]
        ancestries = [self._ancestry(fake, value) for fake, value in zip(fakes, values, strict=False)]
        self.uses[op] = SeenOp(torch.is_grad_enabled(), ancestries)
        # Torch resolves a lazy conjugation or negation below autograd, so that copy has no history of its own.
        if op.target is torch.ops.aten.clone.default and ancestries[0] is not None:
            if fakes[0].is_conj() or fakes[0].is_neg():
                self._resolved.update(op.writes)

    def replace(self, old: Op, new: Op) -> None:
        self.uses[new] = self.uses.pop(old)

    def check_seals(self, roots: list[torch.Tensor], nodes: set[Any]) -> None:
        """`nodes` is the graph of the function's outputs, `roots`."""
        for sealed in self.sealed:
            inward = [edge for node in nodes if not sealed.holds(node) for edge in node.next_functions]
            if sealed.is_broken_by([*inward, *((x.grad_fn, x.output_nr) for x in roots)]):
                raise UnsupportedError("A tensor leaves a reentrant checkpoint other than as one of its results.")

    def _ancestry(self, fake: torch.Tensor, value: Value) -> Ancestry:
        if not fake.requires_grad:
            return (None, 0) if value.name in self._resolved else None
        if is_view(fake):
            return View(fake, write_count(fake))
        if fake.is_leaf:
            return fake
        edge = fake.grad_fn, fake.output_nr
        self.names.setdefault(edge, value)
        return edge


def autograd_nodes(outputs: Iterable[torch.Tensor]) -> set[Any]:
    """All that the outputs lead to."""
    nodes: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes
