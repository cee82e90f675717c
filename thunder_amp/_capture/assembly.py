"""Puts a Capture together once the function has returned: its results, its backward and its epilogue."""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch.autograd.graph import get_gradient_edge

from thunder_amp._capture import ending
from thunder_amp._capture.aliases import Aliases
from thunder_amp._capture.backward import Arrival, BackwardRecorder
from thunder_amp._capture.overlap import guard_untouched
from thunder_amp._capture.python.builtins import Builtins
from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.reach import holds_fakes
from thunder_amp._capture.python.rebuild import Rebuilder
from thunder_amp._capture.python.torch_api import TorchApi
from thunder_amp._capture.python.watch import Readings
from thunder_amp._capture.result import Capture, OutputKind
from thunder_amp._capture.script import Script, write_script
from thunder_amp._capture.tensors.calls import Calls
from thunder_amp._capture.tensors.fakes import Fakes, Input
from thunder_amp._capture.tensors.history import autograd_nodes
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Named, Names, Number, Op, Site, Trace, Value, flat
from thunder_amp._torch.dispatch import no_function_modes


class AssemblyHost(Protocol):
    """What the assembly needs of the capture that ran the function."""

    names: Names
    fakes: Fakes
    recorder: Recorder
    calls: Calls
    guards: Guards
    machine: Machine
    builtins: Builtins
    torch_api: TorchApi

    def recording(self) -> contextlib.AbstractContextManager[None]: ...
    def raise_failure(self) -> None: ...


def _invoke(fn: Callable[..., Any], causes: list[torch.Tensor], *args: Any) -> None:
    """`causes` only show which gradients the call exists for."""
    fn(*args)


class Assembly:
    def __init__(self, session: AssemblyHost) -> None:
        self.session, self.names, self.fakes, self.recorder = session, session.names, session.fakes, session.recorder
        self.calls, self.guards, self.machine = session.calls, session.guards, session.machine
        self.outputs = ending.TraceOutputs(self.recorder, self._variable_of)
        self._backward = BackwardRecorder(self.recorder, self.calls)
        # The Python objects that the backward takes, each with what gives the epilogue's code for it.
        self._late: list[tuple[Handle, Callable[[], str]]] = []
        self._late_builder = Rebuilder(self.guards, self.machine.created, self.outputs.detached_code, "held")

    @property
    def differentiating(self) -> Site | None:
        """The call whose backward is being recorded."""
        return self._backward.site

    def for_backward(self, value: Any) -> Handle:
        return self._add_late(lambda: self._late_builder.build(value))

    def _add_late(self, code: Callable[[], str]) -> Handle:
        self._late.append((Handle(self.names.numbered("late")), code))
        return self._late[-1][0]

    def is_fixed(self, value: Any) -> bool:
        """Whether it is the same object in each call."""
        source = self.guards.source(value)
        return source is not None and source.pinned

    def is_from_outside(self, value: Any) -> bool:
        return self.guards.source(value) is not None

    def for_replay(self, value: Any) -> Any:
        """What stands for an object that a custom backward can reach, since each call may have its own."""
        is_made = id(value) in self.machine.created or isinstance(value, (FunctionType, MethodType, functools.partial))
        if self.is_fixed(value) or not (is_made or self.is_from_outside(value)):
            return value
        if holds_fakes(value, self.guards):
            raise UnsupportedError("a custom Function that keeps tensors inside an object of its own")
        code = self._late_builder.build(value)
        return self._add_late(lambda: code)

    def _take_readings(self) -> int | None:
        if not (reads := list(self.guards.watch.reads.values())):
            return None
        self._add_late(lambda: f"{self.guards.constant(Readings)}({self._late_builder.build(reads)})")
        return len(self._late) - 1

    def _variable_of(self, source: Input) -> str:
        return self.guards.adopt(source.real, source.path).variable

    def _replay_in_backward(self, effect: Effect) -> None:
        """A write by a custom backward becomes a call in the backward trace."""
        computed: list[Any] = []

        def parameter(value: Any) -> str:
            computed.append(value)
            return f"computed[{len(computed) - 1}]"

        builder = Rebuilder(self.guards, self.machine.created, parameter, "made")
        builder.replay(effect)
        name = self.names.numbered("effect")

        def define() -> str:
            self._late_builder.lines += [f"def {name}(*computed):", *(f"    {line}" for line in builder.lines)]
            return name

        arguments = self._add_late(define), self._backward.causes, *computed
        self.recorder.emit(_invoke, arguments, None, name="python_effect", keep=True)

    def finish(self, result: Any, autograd: bool, given: set[int]) -> Capture:
        """`result` is what the function returned, and `given` holds the ids of its arguments."""
        recorder, outputs = self.recorder, self.outputs
        builder = Rebuilder(self.guards, self.machine.created, outputs.code, "made")
        for effect in (*self.machine.effects.log, *self.session.builtins.net_context_changes()):
            builder.replay(effect)
        returned = builder.build(result)
        self._place_hooks(builder)
        late_code = [code() for _, code in self._late]
        ending.refuse_accumulated_gradients(self.fakes.inputs.values())
        written = {i: outputs.index(x.fake) for i, x in enumerate(self.fakes.inputs.values()) if x.has_new_history}
        aliases = self._aliases() if autograd and torch.is_grad_enabled() else {}
        named_outputs = outputs.named()
        forward_ops, recorder.ops = recorder.ops, []

        differentiable = [autograd and getattr(x, "grad_fn", None) is not None for x in outputs.fakes]
        differentiable = [flag and index not in aliases for index, flag in enumerate(differentiable)]
        kinds = outputs.kinds(differentiable, aliases)
        roots = [x for x, flag in zip(outputs.fakes, differentiable, strict=True) if flag]
        cotangents = ending.make_cotangents(recorder, roots)
        named_cotangents = [recorder.name_of(x) for x in cotangents]
        nodes = autograd_nodes(roots)
        recorder.history.check_seals(roots, nodes)
        with self.fakes.scratch():
            own_outputs = [None if index in aliases else x for index, x in enumerate(outputs.fakes)]
            script = write_script(recorder, forward_ops, own_outputs, nodes, self) if roots else Script()
        used_by_forward = len(self.fakes.inputs)
        of_inputs, of_outputs = self._record_backward(kinds, cotangents) if roots else ([], [])
        readings = self._take_readings()
        late_code += [code() for _, code in self._late[len(late_code) :]]
        self._refuse_used_handles()

        inputs = list(self.fakes.inputs.values())
        symbols = self.fakes.symbol_numbers()
        forward_inputs: list[Named] = [*(source.value for source in inputs), *symbols]
        backward = None
        saved: list[Named] = []
        arrivals = [*of_inputs, *[Arrival()] * (len(forward_inputs) - len(of_inputs)), *of_outputs]
        if roots:
            grads = [x.gradient for x in arrivals]
            own = [*named_cotangents, *(handle for handle, _ in self._late)]
            saved = _saved(forward_inputs, forward_ops, recorder.ops, own, grads)
            backward = Trace(
                "backward", [*saved, *own], recorder.ops, tuple(grads), self.names, "Capture of torch's autograd"
            )
        self.guards.finish(symbols, self.fakes.conditions())
        views = ["out = list(out)", *aliases.values()] if aliases else []
        epilogue = [*self._copies_back(written, kinds), *views, *builder.lines, *self._late_builder.lines]
        epilogue += [f"late.extend([{', '.join(late_code)}])"] if late_code and roots else []
        results, weights = (tuple(named_outputs), tuple(saved)), _weights(inputs, given)
        forward = Trace("computation", forward_inputs, forward_ops, results, self.names, "Capture")
        return Capture(
            forward=forward,
            backward=backward,
            reached_from=[x.outputs for x in arrivals],
            script=script,
            output_kinds=kinds,
            cloned_inputs=written,
            weights=weights,
            untouched=guard_untouched(forward, inputs, weights, self.guards) if self.fakes.have_values else frozenset(),
            plain_inputs=self.fakes.have_values,
            module_classes=self.session.torch_api.paths.classes,
            outermost_modules=self.session.torch_api.paths.roots,
            guards=self.guards.steps,
            input_code=[*map(self._variable_of, inputs), *(symbol.name for symbol in symbols)],
            epilogue=[*epilogue, f"return {returned}"],
            constants=self.guards.constants,
            readings=readings,
            read_late=[source.value.name for source in inputs[used_by_forward:]],
            sizes=self.fakes.sizes,
            interpreter_log=self.machine.frames.runtime.interp_log,
        )

    def _copies_back(self, written: dict[int, int], kinds: list[OutputKind]) -> list[str]:
        """Into the inputs that the trace has clones of. Autograd's nodes see to those that have a gradient."""
        inputs = list(self.fakes.inputs.values())
        return [
            f"{self._variable_of(inputs[index])}.copy_(out[{place}])"
            for index, place in written.items()
            if not kinds[place].has_cotangent
        ]

    def _aliases(self) -> dict[int, str]:
        variables = list(map(self._variable_of, self.fakes.inputs.values()))
        return Aliases(self.recorder, self.outputs.fakes, self.guards.constant).lines(variables)

    def _place_hooks(self, builder: Rebuilder) -> None:
        """A hooked tensor becomes an output, and its real counterpart gets the hook, unless it was overwritten."""
        for noted in self.recorder.history.hooks:
            if noted.fake.grad_fn is noted.node:
                noted.handle.remove()
                builder.replay(Effect(torch.Tensor.register_hook, (noted.fake, noted.hook)))
            elif any(x.fake is noted.fake and x.first_grad_fn is noted.node for x in self.fakes.inputs.values()):
                raise UnsupportedError("The function puts a hook on a tensor from outside, and then writes into it.")
            else:
                noted.late = self.for_backward(noted.hook)

    def _refuse_used_handles(self) -> None:
        """They belong to the fakes. One that the function used or kept has become a constant of the generated code."""
        constants = set(map(id, self.guards.constants.values()))
        if any(id(noted.handle) in constants for noted in self.recorder.history.hooks):
            raise UnsupportedError("The function uses or keeps the handle of a tensor's hook.")

    def _record_backward(
        self, kinds: list[OutputKind], cotangents: list[torch.Tensor]
    ) -> tuple[list[Arrival], list[Arrival]]:
        """The gradient of each input, and what reaches each output from the others."""
        self.calls.in_backward = True
        self.machine.effects.end_forward(self._replay_in_backward)
        outputs, inputs = list(zip(self.outputs.fakes, kinds, strict=True)), list(self.fakes.inputs.values())
        roots = {index: x for index, (x, kind) in enumerate(outputs) if kind.has_cotangent}
        with self.fakes.scratch(), torch.enable_grad():
            wanted = [source.edge for source in inputs if source.edge is not None]
            wanted += [get_gradient_edge(x) for x, kind in outputs if kind is OutputKind.LEAF]
        try:
            with self.session.recording():
                at_wanted, at_roots = map(iter, self._backward.record(roots, cotangents, wanted))
        finally:
            self.session.raise_failure()
        of_inputs = [Arrival() if source.edge is None else next(at_wanted) for source in inputs]
        of_outputs = []
        for kind in kinds:
            if kind.has_cotangent:
                of_outputs.append(next(at_roots))
            else:
                of_outputs.append(next(at_wanted) if kind is OutputKind.LEAF else Arrival())
        return of_inputs, of_outputs


def _weights(inputs: list[Input], given: set[int]) -> dict[str, str]:
    with no_function_modes():
        weights = [source for source in inputs if source.is_weight]
        parameters = {id(source) for source in weights if isinstance(source.real, torch.nn.Parameter)}
    if parameters:  # beside them, an argument that requires grad is a batch
        weights = [source for source in weights if id(source) in parameters or id(source.real) not in given]
    return {source.value.name: source.path.removeprefix("self.") for source in weights}


def _saved(inputs: list[Named], forward: list[Op], backward: list[Op], own: list[Any], grads: list[Any]) -> list[Named]:
    """What the backward reads of the forward: values, and the symbols in their sizes."""
    available = {x.name: x for x in (*inputs, *(x for op in flat(forward) for x in op.outputs))}
    read = [name for op in flat(backward) for name in op.reads] + [x.name for x in grads if x is not None]
    tensors = [x for op in flat(backward) for x in op.tensors] + [x for x in own if isinstance(x, Value)]
    numbers: list[Number] = [number for x in tensors for number in x.meta.numbers]
    read += [symbol for number in numbers for symbol in number.symbols]
    return [available[name] for name in dict.fromkeys(read) if name in available]
