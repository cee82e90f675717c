"""The forward as autograd saw it. Replayed with autograd on, it gives the graph that eager would have made."""

import copy
import operator
import types
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from thunder_amp._capture.backward import is_custom
from thunder_amp._capture.python.literals import NUMBER_TYPES
from thunder_amp._capture.tensors.history import Ancestry, Edge, ModuleHooks, View
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Number, Op, Value, flat
from thunder_amp._torch.autograd import class_of, count_results, number_of, saved_by, saves_result, set_grad_mode
from thunder_amp._torch.pytree import tree_flatten, tree_leaves, tree_unflatten
from thunder_amp._torch.tensors import is_view, write_count


@dataclass(frozen=True)
class Link:
    """A tensor as one op got it. A trace has one name for tensors that differ only in their history."""

    value: Value
    attached: bool = False
    function: tuple[int, int] | None = None  # the custom Function, by number, and which of its results it is
    output: int | None = None  # which output of the compiled function it is


@dataclass(frozen=True)
class OpStep:
    op: Op
    grad_enabled: bool
    links: list[Link]  # one for each tensor argument


@dataclass(frozen=True)
class FunctionStep:
    """A custom Function whose forward's ops have run. Links, Numbers and Handles stand for each call's own state."""

    number: int
    backward: types.FunctionType
    closure: dict[int, Any]  # the cells of `backward` that hold such values
    attributes: dict[str, Any]  # of its context
    saved: list[Link | None]
    inputs: list[Link | None]  # None for an argument that needs no gradient
    results: list[Value | None]
    sees_none: bool  # whether a missing gradient is given to it as None
    module_hooks: ModuleHooks | None  # set if it only exists to carry these

    @property
    def state(self) -> list[Link]:
        """The tensors that its backward can reach."""
        return [x for x in tree_leaves((self.closure, self.attributes, self.saved)) if isinstance(x, Link)]

    @property
    def values(self) -> list[Value]:
        links = [*self.state, *filter(None, self.inputs)]
        return [*(link.value for link in links), *(x for x in self.results if x is not None)]


@dataclass(frozen=True)
class HookStep:
    """The hook of a tensor that is overwritten later."""

    link: Link
    hook: Handle


Step = OpStep | FunctionStep | HookStep


@dataclass
class Script:
    steps: list[Step] = field(default_factory=list)
    roots: dict[int, Link] = field(default_factory=dict)  # the differentiable outputs
    saved: set[str] = field(default_factory=set)  # what autograd saves: more than the first derivatives read
    self_saved: list[int] = field(default_factory=list)  # the outputs that their own op saves
    hooked: list[int] = field(default_factory=list)  # the outputs that the function put a hook on
    lasting: list[int] = field(default_factory=list)  # inputs that outlive the call anyway: parameters and leaves
    obstacle: str | None = None  # why there can be no replay


class KnownObjects(Protocol):
    """What the capture knows of Python objects."""

    def is_fixed(self, value: Any) -> bool: ...
    def is_from_outside(self, value: Any) -> bool: ...
    def for_replay(self, value: Any) -> Any: ...


class _Writer:
    def __init__(self, recorder: Recorder, outputs: Sequence[Any], nodes: set[Any], objects: KnownObjects) -> None:
        self.recorder, self.history, self.objects = recorder, recorder.history, objects
        self.inputs = {id(x.fake) for x in recorder.fakes.inputs.values() if x.edge is not None}
        tensors = [(index, x) for index, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]
        self.output_edges = {(x.grad_fn, x.output_nr): index for index, x in tensors if not x.is_leaf}
        self.output_leaves = {id(x): index for index, x in tensors if x.is_leaf and not is_view(x)}
        functions = list(filter(is_custom, nodes))
        self.functions = {node: n for n, node in enumerate(sorted(functions, key=number_of))}
        self.names: dict[Any, Value] = {}
        if functions:  # what no op has used is known by its last name
            self.names = {_edge(fake): value for fake, value in recorder.named_fakes()}
            inputs = recorder.fakes.inputs.values()
            self.names.update({(x.edge.node, x.edge.output_nr): x.value for x in inputs if x.edge})
            self.names.update(self.history.names)

    def link(self, value: Value, ancestry: Ancestry) -> Link:
        if isinstance(ancestry, View):
            if write_count(ancestry.fake) != ancestry.version:  # then it was no output yet, and no Function's result
                return Link(value, attached=True)
            ancestry = _edge(ancestry.fake) or ancestry.fake
        if isinstance(ancestry, tuple):
            function = (self.functions[ancestry[0]], ancestry[1]) if ancestry[0] in self.functions else None
            return Link(value, True, function, self.output_edges.get(ancestry))
        output = self.output_leaves.get(id(ancestry))
        return Link(value, output is not None or id(ancestry) in self.inputs, output=output)

    def link_to(self, fake: torch.Tensor) -> Link:
        return self.link(self.recorder.name_of(fake), _edge(fake) or fake)

    def op_step(self, op: Op) -> OpStep:
        values = [x for x in op.inputs if isinstance(x, Value)]
        if (use := self.history.uses.get(op)) is None:
            return OpStep(op, False, [Link(value) for value in values])
        return OpStep(op, use.grad_enabled, list(map(self.link, values, use.ancestries)))

    def _template(self, state: Any) -> Any:
        def stand_in(x: Any) -> Any:
            if self.recorder.fakes.owns(x):
                return self.link_to(x)
            return Number.of(x) if type(x) in NUMBER_TYPES else self.objects.for_replay(x)

        items, structure = tree_flatten(state, is_leaf=self.objects.is_from_outside)
        stand_ins = list(map(stand_in, items))
        return state if all(map(operator.is_, items, stand_ins)) else tree_unflatten(stand_ins, structure)

    def _closure(self, backward: types.FunctionType) -> dict[int, Any]:
        closure = {}
        for index, cell in enumerate(getattr(backward, "__closure__", None) or ()):
            contents = cell.cell_contents
            state = _in_callers_grad_mode(contents)
            if not self.objects.is_fixed(cell):
                state = self._template(state)
            if state is not contents:
                closure[index] = state
        return closure

    def _input(self, edge: Edge) -> Link:
        if edge in self.names:
            return self.link(self.names[edge], edge)
        if not hasattr(edge[0], "variable"):
            raise UnsupportedError("a custom Function whose argument is a view that is overwritten later")
        return self.link_to(edge[0].variable)  # a leaf that the function made

    def function_step(self, node: Any, number: int) -> FunctionStep:
        function = getattr(class_of(node), "original", class_of(node))
        backward = function.vjp if function.backward is torch.autograd.Function.backward else function.backward
        saved = self.history.saved.get(node) or saved_by(node)
        if not all(x is None or isinstance(x, torch.Tensor) for x in saved):
            raise UnsupportedError(f"the registered backward of {function.__name__} inside a checkpoint")
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        return FunctionStep(
            number,
            backward,
            closure=self._closure(backward),
            attributes={name: self._template(x) for name, x in vars(node).items()},
            saved=[None if x is None else self.link_to(self.recorder.fake(x)) for x in saved],
            inputs=[self._input(next(edges)) if needed else None for needed in node.needs_input_grad],
            results=[self.names.get((node, index)) for index in range(count_results(node))],
            sees_none=node in self.history.sees_none,
            module_hooks=self.history.module_hooks.get(node),
        )

    def steps(self, ops: list[Op]) -> list[Step]:
        """A Function comes right after the last op that makes one of its values."""
        made_after = {name: index + 1 for index, op in enumerate(ops) for name in op.writes}
        following: dict[int, list[Step]] = defaultdict(list)
        position, after_function = 0, {}
        for node, number in self.functions.items():
            step = self.function_step(node, number)
            position = max([position, *(made_after.get(x.name, 0) for x in step.values)])
            following[position].append(step)
            after_function[node] = position
        for noted in self.history.hooks:
            if noted.late is not None and (edge := (noted.node, noted.result)) in self.history.names:
                link = self.link(self.history.names[edge], edge)
                position = after_function.get(noted.node, made_after.get(link.value.name, 0))
                following[position].append(HookStep(link, noted.late))
            elif noted.late is not None:
                raise UnsupportedError("the hook of a view that is then overwritten")
        steps: list[Step] = [*following[0]]
        for position, op in enumerate(ops, 1):
            steps += [self.op_step(op), *following.get(position, ())]
        return steps


def _edge(fake: torch.Tensor) -> Edge | None:
    try:
        return None if fake.is_leaf else (fake.grad_fn, fake.output_nr)
    except RuntimeError:  # a view that autograd forbids to use, as its base has changed
        return None


def _in_callers_grad_mode(value: Any) -> Any:
    """Dynamo hands over a custom backward as a graph that begins by switching grad mode off."""
    if not isinstance(value, torch.fx.GraphModule):
        return value
    graph = copy.deepcopy(value.graph)
    switches = [node for node in graph.nodes if node.target is set_grad_mode]
    for node in {*switches[:1], *switches[-1:]}:
        graph.erase_node(node)
    return torch.fx.GraphModule(value, graph)


def write_script(
    recorder: Recorder, calls: list[Op], outputs: Sequence[Any], nodes: set[Any], objects: KnownObjects
) -> Script:
    """Needs the graph `nodes` as the forward left it."""
    writer, history = _Writer(recorder, outputs, nodes, objects), recorder.history
    names = {id(fake): value.name for fake, value in recorder.named_fakes()}
    script = Script(
        roots={index: writer.link_to(outputs[index]) for index in writer.output_edges.values()},
        saved={names[id(x)] for node in nodes for x in saved_by(node) if id(x) in names},
        self_saved=[index for edge, index in writer.output_edges.items() if saves_result(*edge)],
        hooked=[index for index, x in enumerate(outputs) if any(noted.fake is x for noted in history.hooks)],
        lasting=[i for i, x in enumerate(recorder.fakes.inputs.values()) if x.is_weight],
    )
    try:
        script.steps = writer.steps(list(flat(calls)))
        script.saved.update(x.value.name for step in script.steps if isinstance(step, FunctionStep) for x in step.state)
    except (UnsupportedError, ValueError) as error:  # the latter for an empty cell; the first order needs no script
        script.obstacle = str(error)
    return script
