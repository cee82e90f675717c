"""Builds the graph that eager autograd would have, from the captured forward and the values that were saved.

Torch's own formulas then give derivatives of any order, in the forward's dtypes and with its dropout masks.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import BackwardHook

from thunder_amp._autograd.replay.meetings import Meetings
from thunder_amp._autograd.replay.plan import Plan, Way, opaque_call_of, operator_of
from thunder_amp._autograd.replay.shims import Attach, Divert, Steering, Supplying, replaced
from thunder_amp._capture import (
    Capture,
    FunctionStep,
    HookStep,
    Link,
    OpStep,
    RandomState,
    get_random_state,
    swap_random_state,
)
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Number, Op, Value, leaves, map_leaves
from thunder_amp._torch.autograd import class_of, run_engine, zero_gradient
from thunder_amp._torch.dispatch import no_autocast
from thunder_amp._torch.pytree import tree_leaves, tree_map
from thunder_amp._torch.storage import strided_zeros

Tensor = torch.Tensor


def own_nodes(start: Any) -> set[Any]:
    """The nodes of its replay that a node leads to."""
    nodes, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            function = class_of(node) if isinstance(node, BackwardCFunction) else None
            if function is not Attach:
                edges = node.next_functions[:1] if function is Divert else node.next_functions
                waiting += [earlier for earlier, _ in edges]
    return nodes


def _with_cells(function: Any, contents: Mapping[int, Any]) -> types.FunctionType:
    """A copy of a function, in which the closure's cells at these places have other contents."""
    cells = [types.CellType(contents[i]) if i in contents else cell for i, cell in enumerate(function.__closure__)]
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Replay:
    def __init__(
        self,
        capture: Capture,
        plan: Plan,
        available: Mapping[str, Any],
        outputs: Mapping[int, Tensor],
        late: Sequence[Any],
        meetings: Meetings,
    ) -> None:
        self._capture, self._plan, self._real_outputs = capture, plan, outputs
        self._available = {name: available[name] for name in plan.supplied}
        self._values = {name: x for name, x in self._available.items() if not isinstance(x, Tensor)}
        assert capture.backward is not None
        self._values.update(zip((x.name for x in capture.backward.args[::-1]), late[::-1], strict=False))
        self._module_hooks: dict[str, BackwardHook] = {}
        self._detached: dict[str, Tensor] = {}
        self._function_results: dict[tuple[int, int], Tensor] = {}
        self._stand_ins: dict[int, Tensor] = {}  # for the outputs
        self._copies: list[Tensor] = []
        self._roots: dict[int, GradientEdge] = {}
        self._targets: dict[int, list[GradientEdge]] = {}
        self._diverted: dict[int, list[Tensor]] = {}  # by output
        self._functions: dict[Any, int] = {}  # the number of each custom Function's node
        others = [step for step in capture.script.steps if not isinstance(step, OpStep)]
        self._steering = Steering(meetings, any(isinstance(x, HookStep) or x.module_hooks for x in others))
        self._real_roots = {index: link for index, link in capture.script.roots.items() if index in outputs}
        self._self_saved = [index for index in capture.script.self_saved if index in outputs]

    def run(self, inputs: Mapping[int, Any], gpus: list[torch.device], random_state: RandomState | None) -> None:
        """`inputs` has, by place, tensors with the histories of the call's inputs."""
        script, names = self._capture.script, self._capture.forward.args
        if random_state is not None:
            swap_random_state(gpus, random_state)
        with torch.enable_grad(), no_autocast():
            for index, x in enumerate(names):
                if isinstance(x, Value):
                    tensor = self._values[x.name] = self._saved_or_blank(x)
                    if x.requires_grad:
                        tensor = self._values[x.name] = Attach.apply(inputs[index], [tensor.detach()])
                        self._targets[index] = [get_gradient_edge(tensor)]
            for step in script.steps:
                if isinstance(step, FunctionStep):
                    self._apply_function(step)
                elif isinstance(step, HookStep):
                    self._tensor(step.link).register_hook(self._values[step.hook.name])
                else:
                    self._run_op(step)
            for index, link in script.roots.items():
                if (root := self._unlinked(link)).requires_grad:
                    self._roots[index] = get_gradient_edge(root)
                    self._targets[len(names) + index] = [self._roots[index]]
            for index, stand_in in self._stand_ins.items():
                self._targets.setdefault(len(names) + index, []).append(get_gradient_edge(stand_in))
        self._locate_functions()
        # Autograd raises if it gets to a blank, as eager does for a saved tensor that has changed.
        blanks = [self._values[name] for name in self._plan.missing if isinstance(self._values.get(name), Tensor)]
        torch.autograd.graph.increment_version(blanks + self._copies)
        self._values, self._available, self._detached, self._function_results = {}, {}, {}, {}

    def _locate_functions(self) -> None:
        """Notes which outputs lead to each custom Function, and which inputs and outputs it leads to."""
        meetings = self._steering.meetings
        for index, edge in self._roots.items() if self._functions else ():
            for node in self._functions.keys() & own_nodes(edge.node):
                meetings.outputs[self._functions[node]].add(index)
        for node, number in self._functions.items():
            earlier = own_nodes(node) - {node}
            reached = (target for target, edges in self._targets.items() if any(x.node in earlier for x in edges))
            meetings.targets[number].update(reached)

    def join(self, output: int, real: Callable[[], GradientEdge | None]) -> None:
        """A later backward can reach an output's replay without passing the output, as by what `tanh` saves."""
        if (edge := self._roots.get(output)) is None:
            return
        if output in self._diverted:
            hook = functools.partial(self._steering.divert, self._diverted[output], edge.output_nr)
        else:
            hook = functools.partial(self._steering.show_to_hooks, real, edge.output_nr)
        edge.node.register_prehook(hook)

    def gradients(self, cotangents: Mapping[int, Tensor | None], targets: Sequence[int]) -> dict[int, Tensor | None]:
        """The gradients of some inputs and outputs, given the whole gradients of the outputs that they come from."""
        meetings = self._steering.meetings.current()
        roots = [(self._roots[i], x) for i, x in cotangents.items() if i in self._roots]
        wanted = [(target, edge) for target in targets for edge in self._targets.get(target, ())]
        if not roots or not wanted:
            return {}
        hooks = [edge.node.register_prehook(functools.partial(replaced, edge.output_nr, x)) for edge, x in roots]
        self._steering.serving = meetings
        try:
            with no_autocast():
                edges = tuple(edge for edge, _ in roots)
                grads = tuple(zero_gradient(edge) if x is None else x for edge, x in roots)
                inputs = tuple(edge for _, edge in wanted)
                found = run_engine(edges, grads, True, torch.is_grad_enabled(), inputs, True, accumulate_grad=False)
        finally:
            self._steering.serving = None
            for hook in hooks:
                hook.remove()
        gradients: dict[int, Tensor | None] = {}
        for (target, _), gradient in zip(wanted, found, strict=True):
            if gradient is not None:
                gradients[target] = gradient if (other := gradients.get(target)) is None else other + gradient
        return gradients

    def _saved_or_blank(self, value: Value) -> Tensor:
        shape, strides = value.meta.evaluate(self._values)
        saved = self._available.get(value.name)
        if saved is not None and (list(saved.stride()) == strides or not value.meta.dense):
            return saved.detach()  # type: ignore[no-any-return]
        tensor = strided_zeros(shape, strides, value.meta.dtype, value.meta.device)
        if saved is not None:
            return tensor.copy_(saved.detach())
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor  # so that no use can go unnoticed

    def _unlinked(self, link: Link) -> Tensor:
        tensor: Tensor = self._values[link.value.name]
        return tensor if link.function is None else self._function_results.get(link.function, tensor)

    def _tensor(self, link: Link) -> Tensor:
        tensor = self._unlinked(link)
        if not link.attached:
            return self._detached.setdefault(link.value.name, tensor.detach()) if tensor.requires_grad else tensor
        if link.output is None or link.output not in self._real_outputs:
            return tensor
        # What follows an output starts from the real one, so that later backwards pass through it as well.
        if link.output not in self._stand_ins:
            with torch.enable_grad():
                self._stand_ins[link.output] = Attach.apply(self._real_outputs[link.output], [tensor.detach()])
        return self._stand_ins[link.output]

    def _divert(self, arguments: list[Tensor], outputs: list[int]) -> None:
        """Gives the node that is about to make `outputs` a way to the real ones, through one of its arguments."""
        for index in outputs:
            if (place := next((i for i, x in enumerate(arguments) if x.requires_grad), None)) is not None:
                diverted = self._diverted[index] = []
                arguments[place] = Divert.apply(arguments[place], self._real_outputs[index], diverted)

    def _run_op(self, step: OpStep) -> None:
        op, way = step.op, self._plan.ways[step.op]
        if op.target is get_random_state and op.output.name in self._available:
            swap_random_state(op.args[0], self._available[op.output.name])
        if way is Way.SUPPLY and any(x.name in self._plan.missing for x in op.outputs if not isinstance(x, Value)):
            raise UnsupportedError(
                f"{op.site}: a backward with create_graph=True must repeat {op.site.call}, but its arguments have "
                "changed or were freed."
            )
        if way is Way.SUPPLY and not (op.mutates or any(isinstance(x, Value) for x in op.outputs)):
            return
        originals = [self._tensor(link) for link in step.links]
        tensors = list(originals)
        if step.grad_enabled and not (op.is_view or op.mutates):
            self._divert(tensors, [i for i in self._self_saved if self._real_roots[i].value.name in op.writes])
        remaining = iter(tensors)

        def argument(x: Any) -> Any:
            return next(remaining) if isinstance(x, Value) else self._evaluate(x)

        args, kwargs = map_leaves(argument, op.operator_arguments)
        given = {link.value.name: tensor for link, tensor in zip(step.links, tensors, strict=True)}
        assert op.target is not None
        with torch.set_grad_enabled(step.grad_enabled):
            if (call := opaque_call_of(op)) is not None:
                results = [None, *(x for x in tree_leaves(call.run(args)) if x is not None)]
            elif way is Way.COMPUTE or (op.is_view and self._available.keys().isdisjoint(op.writes)):
                results = op.target(*args, **kwargs)
            elif (operator := operator_of(op)) is None:
                results = self._supply(op, given)
            else:
                with Supplying(operator, functools.partial(self._supply, op, given)) as mode:
                    results = operator(*args, **kwargs)
                self._copies += mode.copies if op in self._plan.blind else []
        for original, tensor in zip(originals, tensors, strict=True):
            if tensor is not original:  # the op may have saved it, and what is computed from that leads to no output
                Attach.apply(original, [tensor.detach_()])
        for x, result in zip(leaves(op.output), leaves(results), strict=False):
            if x is not None:
                self._values[x.name] = result

    def _supply(self, op: Op, given: Mapping[str, Tensor]) -> Any:
        def result(x: Any) -> Any:
            if not isinstance(x, Value):
                return None if x is None else self._available.get(x.name)
            if op.views.get(x.name) not in op.mutates:
                return self._saved_or_blank(x)
            written = given[op.views[x.name]]
            if x.name in self._available:
                written.data.copy_(self._available[x.name].detach())
            return written

        return map_leaves(result, op.output)

    def _evaluate(self, x: Any) -> Any:
        if isinstance(x, Link):
            return self._tensor(x)
        if isinstance(x, Number):
            return x.evaluate(self._values)
        return self._values[x.name] if isinstance(x, Handle) else x

    def _fill(self, state: Any) -> Any:
        is_template = any(isinstance(x, (Link, Number, Handle)) for x in tree_leaves(state))
        return tree_map(self._evaluate, state) if is_template else state

    def _apply_function(self, step: FunctionStep) -> None:
        # A backward may return a gradient for any tensor, even one that needs none.
        inputs = [torch.empty(0) if link is None else self._tensor(link) for link in step.inputs]
        results = self._call_function(step, inputs) if step.module_hooks is None else self._hang_hooks(step, inputs)
        given = {link.value.name for link in step.inputs if link is not None}
        for index, (x, result) in enumerate(zip(step.results, results, strict=True)):
            if x is not None and result is not None:
                self._function_results[step.number, index] = result
                if x.name not in given:
                    self._values[x.name] = result

    def _hang_hooks(self, step: FunctionStep, inputs: list[Tensor]) -> list[Tensor | None]:
        place = step.module_hooks
        assert place is not None
        if (hooks := self._module_hooks.get(place.late[0].name)) is None:
            hooks = self._module_hooks[place.late[0].name] = BackwardHook(*map_leaves(self._evaluate, place.late))
            hooks.setup_input_hook((None,) * place.arguments)  # in case none of them needs a gradient
        tensors = iter(inputs)
        values = tuple(next(tensors) if is_tensor else None for is_tensor in place.is_tensor)
        hooked = hooks.setup_output_hook(values) if place.on_results else hooks.setup_input_hook(values)
        return [x for x in hooked if x is not None]

    def _call_function(self, step: FunctionStep, inputs: list[Tensor]) -> list[Tensor | None]:
        results = [None if x is None else self._values[x.name].detach() for x in step.results]
        by_name = {x.name: result for x, result in zip(step.results, results, strict=True) if x is not None}
        for index, result in enumerate(results):
            if result is not None:
                self._function_results[step.number, index] = result  # its state may hold them

        def saved(link: Link | None) -> Tensor | None:
            if link is not None and not link.attached and link.value.name in by_name:
                return by_name[link.value.name]  # autograd stores a Function's own result without its history
            return None if link is None else self._tensor(link)

        def prepare(ctx: Any) -> Any:
            self._functions[ctx] = step.number
            ctx.set_materialize_grads(not step.sees_none)
            ctx.save_for_backward(*map(saved, step.saved))
            vars(ctx).update({name: self._fill(state) for name, state in step.attributes.items()})
            return tuple(results)

        contents = {index: self._fill(state) for index, state in step.closure.items()}
        backward = _with_cells(step.backward, contents) if contents else step.backward
        function = self._steering.function(step.number, backward)
        kept = {link.value.name for link in step.saved if link is not None and not link.attached}
        own = {i: x.value.name for i, x in self._real_roots.items() if x.function and x.function[0] == step.number}
        self._divert(inputs, [index for index, name in own.items() if name in kept])
        function.prepare = prepare
        function.apply(*inputs)
        del function.prepare
        return results
