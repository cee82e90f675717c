"""One capture from start to end: the interpreter, the recorder and the guards, wired together."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from thunder_amp._capture import ending
from thunder_amp._capture.graph import Graphs
from thunder_amp._capture.python.builtins import Builtins
from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.rebuild import Builder
from thunder_amp._capture.python.torch_api import TorchApi
from thunder_amp._capture.result import Capture
from thunder_amp._capture.tensors.calls import Calls, Place, place
from thunder_amp._capture.tensors.fakes import Fakes, Input, SizeHistory
from thunder_amp._capture.tensors.module_hooks import RecordedHooks
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Named, Names, Number, Op, Site, Trace, Value, leaves
from thunder_amp._paths import ModulePaths
from thunder_amp._policy import ModuleStack, Policy
from thunder_amp._state import ThreadState, unobserved


def capture(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    argument_names: list[str],
    history: SizeHistory,
    symbolic: bool,
    policy: Policy | None,
    autograd: bool,
    record_history: bool,
) -> Capture:
    """Raises what the function raises, or UnsupportedError. Either way no object of the user's stays changed."""
    opaque_at: set[Place] = set()
    first_error = None
    while True:
        session = _Session(fn, history, symbolic, policy, record_history)
        session.calls.opaque_at = opaque_at
        try:
            # In a context of its own, what the function does to context variables needs no undoing.
            return contextvars.copy_context().run(session.run, args, kwargs, argument_names, autograd)
        except Exception as error:
            # A call whose backward fails on fakes is left to autograd, which runs it only if a gradient gets there.
            first_error = first_error or error
            site = session.differentiating
            if site is None or symbolic or isinstance(error, UnsupportedError) or place(site, site.call) in opaque_at:
                raise first_error from first_error.__cause__
            opaque_at.add(place(site, site.call))


def _invoke(fn: Callable[..., Any], *args: Any) -> None:
    fn(*args)


class _Session:
    def __init__(
        self,
        fn: Callable[..., Any],
        history: SizeHistory,
        symbolic: bool,
        policy: Policy | None,
        record_history: bool,
    ) -> None:
        self.fn, self.names = fn, Names()
        self.fakes = Fakes(self.names, history, symbolic)
        self.recorder = Recorder(self.fakes, self.names, self._input_for)
        self.calls = Calls(self.recorder, self, policy)
        self.guards = Guards(lambda path, value: self.fakes.sizes_at(path, (value,))[0])
        self.machine = Machine(self.guards, record_history)
        self.builtins = Builtins(self.machine, self.report_unguarded)
        self.torch_api = TorchApi(self.machine, self.recorder, getattr(fn, "__self__", None))
        self.torch_api.stand_in(torch.utils.hooks.BackwardHook, functools.partial(RecordedHooks, self))
        self.machine.lookasides += [self.builtins, self.torch_api, Graphs(self.machine, self.torch_api, self.recorder)]
        self.outputs = ending.Outputs(self.recorder, self._variable_of)
        self.uniform: dict[int, torch.Tensor] = {}
        self.differentiating: Site | None = None  # the call whose backward is being recorded
        self._given: set[int] = set()  # the arguments, by id
        self._unguarded: dict[str, None] = {}
        self._late: list[tuple[Handle, Callable[[], str]]] = []
        self._late_builder = Builder(self.guards, self.machine.created, self.outputs.detached_code, "held")

    # What the tensor half asks for.

    def site(self) -> Site:
        modules = self.torch_api.modules
        return replace(self.machine.site(), module=modules[-1][0] if modules else None)

    def modules(self) -> ModuleStack:
        return self.torch_api.modules

    def paths(self) -> ModulePaths:
        return self.torch_api.paths

    def report_unguarded(self, what: str) -> None:
        self._unguarded[f"{self.machine.site()} reads {what}"] = None

    def replay(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.machine.effects.record(Effect(fn, args, kwargs))

    def for_backward(self, value: Any) -> Handle:
        return self._add_late(lambda: self._late_builder.build(value))

    def _add_late(self, code: Callable[[], str]) -> Handle:
        self._late.append((Handle(self.names.numbered("late")), code))
        return self._late[-1][0]

    def _input_for(self, real: torch.Tensor) -> Input:
        if id(real) not in self.fakes.inputs:
            # A tensor that the function reached unseen, or made from a list, is held on to.
            source = self.guards.source(real) or self.guards.adopt(real, self.names.numbered("constant"))
            with temporarily_clear_interpreter_stack():  # it may be first used inside vmap or grad
                added = self.fakes.add(real, source.path)
            with torch._C.DisableTorchFunction():
                self.guards.tensor(real, added.value.meta)
        return self.fakes.inputs[id(real)]

    def _variable_of(self, source: Input) -> str:
        return self.guards.adopt(source.real, source.path).variable

    def _replay_in_backward(self, effect: Effect) -> None:
        """A write by a custom backward becomes a call in the backward trace."""
        computed: list[Any] = []

        def parameter(value: Any) -> str:
            computed.append(value)
            return f"computed[{len(computed) - 1}]"

        builder = Builder(self.guards, self.machine.created, parameter, "made")
        builder.replay(effect)
        name = self.names.numbered("effect")

        def define() -> str:
            self._late_builder.lines += [f"def {name}(*computed):", *(f"    {line}" for line in builder.lines)]
            return name

        self.recorder.emit(_invoke, (self._add_late(define), *computed), None, name="python_effect", keep=True)

    # The steps of a capture.

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        with self.machine.frames.running(), self.fakes.active(), self.recorder, self.calls:
            yield

    def _read_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        guards = self.guards
        self._given = set(map(id, leaves((args, kwargs))))
        guards.require(f"len(args) == {len(args)}", "the number of arguments changed")
        guards.require(f"list(kwargs) == {list(kwargs)!r}" if kwargs else "not kwargs", "the keyword arguments changed")
        paths = [*names[: len(args)], *(f"args[{index}]" for index in range(len(names), len(args)))]
        args = tuple(guards.read(f"args[{i}]", arg, paths[i], may_vary=True) for i, arg in enumerate(args))
        kwargs = {key: guards.read(f"kwargs[{key!r}]", arg, key, may_vary=True) for key, arg in kwargs.items()}
        if isinstance(owner := getattr(self.fn, "__self__", None), torch.nn.Module):  # a decorator may hide it
            guards.read("fn.__self__", owner, "self")
        guards.read("fn", self.fn, getattr(self.fn, "__name__", "the function"), pin=True)
        return args, kwargs

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str], autograd: bool) -> Capture:
        before = ThreadState.read()
        self.torch_api.outer_autocast = before.autocast.applied
        raised_by_function = False
        try:
            with unobserved():
                args, kwargs = self._read_arguments(args, kwargs, names)
                try:
                    with self._recording():
                        result = self.machine.call(self.fn, *args, **kwargs)
                except Exception as error:
                    self.machine.note_failure(error)
                    raised_by_function = self.machine.failure is None and not self.fakes.symbols
                    if self.machine.failure is None:
                        raise
                self._raise_failure()
                after = ThreadState.read()
                before.write()
                if after != before:
                    self.replay(_change_thread_state, before, after)
                return self._finish(result, autograd)
        finally:
            self.machine.effects.undo()
            if not raised_by_function:  # else the state is as eager's exception would leave it
                before.write()

    def _raise_failure(self) -> None:
        if self.machine.failure is not None:
            raise self.machine.failure from self.machine.failure.__cause__

    def _finish(self, result: Any, autograd: bool) -> Capture:
        recorder, outputs = self.recorder, self.outputs
        builder = Builder(self.guards, self.machine.created, outputs.code, "made")
        for effect in (*self.machine.effects.log, *self.builtins.net_context_changes()):
            builder.replay(effect)
        returned = builder.build(result)
        late_code = [code() for _, code in self._late]
        cloned = ending.written_under_autograd(list(self.fakes.inputs.values()))
        copies = [f"{self._variable_of(source)}.copy_(out[{outputs.index(source.fake)}])" for source in cloned]
        named_outputs = outputs.named()
        forward_ops, recorder.ops = recorder.ops, []

        trainable = autograd and any(source.edge is not None for source in self.fakes.inputs.values())
        differentiable = [trainable and getattr(x, "grad_fn", None) is not None for x in outputs.fakes]
        kinds = outputs.kinds(differentiable)
        roots = [x for x, flag in zip(outputs.fakes, differentiable, strict=True) if flag]
        cotangents = ending.make_cotangents(recorder, roots)
        named_cotangents = [recorder.name_of(x) for x in cotangents]
        grads = self._record_backward(roots, cotangents) if roots else []
        late_code += [code() for _, code in self._late[len(late_code) :]]

        inputs = list(self.fakes.inputs.values())
        symbols = self.fakes.symbol_numbers()
        forward_inputs: list[Named] = [*(source.value for source in inputs), *symbols]
        backward = None
        saved: list[Named] = []
        if roots:
            grads += [None] * (len(forward_inputs) - len(grads))
            own = [*named_cotangents, *(handle for handle, _ in self._late)]
            saved = _saved(forward_inputs, forward_ops, recorder.ops, own, grads)
            backward = Trace(
                "backward", [*saved, *own], recorder.ops, tuple(grads), self.names, "Capture of torch's autograd"
            )
        self.guards.finish(symbols, self.fakes.conditions())
        epilogue = [*copies, *builder.lines, *self._late_builder.lines]
        epilogue += [f"late.extend([{', '.join(late_code)}])"] if late_code and roots else []
        return Capture(
            forward=Trace(
                "computation", forward_inputs, forward_ops, (tuple(named_outputs), tuple(saved)), self.names, "Capture"
            ),
            backward=backward,
            output_kinds=kinds,
            cloned_inputs=[index for index, source in enumerate(inputs) if any(source is x for x in cloned)],
            weights=self._weights(inputs),
            plain_inputs=self.fakes.have_values,
            module_classes=self.torch_api.paths.classes,
            outermost_modules=self.torch_api.paths.roots,
            guards=self.guards.lines,
            checks=self.guards.checks,
            input_code=[*map(self._variable_of, inputs), *(symbol.name for symbol in symbols)],
            epilogue=[*epilogue, f"return {returned}"],
            constants=self.guards.constants,
            sizes=self.fakes.sizes,
            unguarded=list(self._unguarded),
            interpreter_log=self.machine.frames.runtime.interp_log,
        )

    def _weights(self, inputs: list[Input]) -> dict[str, str]:
        with torch._C.DisableTorchFunction():
            weights = [source for source in inputs if source.is_weight]
            parameters = {id(source) for source in weights if isinstance(source.real, torch.nn.Parameter)}
        if parameters:  # beside them, an argument that requires grad is a batch
            weights = [source for source in weights if id(source) in parameters or id(source.real) not in self._given]
        return {source.value.name: source.path.removeprefix("self.") for source in weights}

    def _record_backward(self, roots: list[torch.Tensor], cotangents: list[torch.Tensor]) -> list[Value | None]:
        self.calls.in_backward = True
        self.machine.effects.end_forward(self._replay_in_backward)
        hooks = [
            node.register_prehook(functools.partial(self._note_site, self.calls.site_of(node)))
            for node in ending.autograd_nodes(roots)
        ]
        try:
            with self._recording():
                grads = ending.run_backward(roots, cotangents, list(self.fakes.inputs.values()))
        finally:
            for hook in hooks:  # the collector cannot see a cycle through a node, and this one holds the real inputs
                hook.remove()
            self._raise_failure()
        self.differentiating = None
        return [None if grad is None else self.recorder.name_of(grad) for grad in grads]

    def _note_site(self, site: Site | None, _: Any) -> None:
        self.differentiating = site


def _change_thread_state(before: ThreadState, after: ThreadState) -> None:
    """The nesting depth is no part of a trace's key, so it is changed by as much as it was while tracing."""
    replace(after, depth=ThreadState.read().depth + after.depth - before.depth).write()


def _flat(calls: list[Op]) -> Iterator[Op]:
    for call in calls:
        yield from call.subsymbols or [call]


def _saved(inputs: list[Named], forward: list[Op], backward: list[Op], own: list[Any], grads: list[Any]) -> list[Named]:
    """What the backward reads of the forward: values, and the symbols in their sizes."""
    available = {x.name: x for x in (*inputs, *(x for op in _flat(forward) for x in op.outputs))}
    read = [name for op in _flat(backward) for name in op.reads] + [x.name for x in grads if x is not None]
    tensors = [x for x in leaves(([op.tensors for op in _flat(backward)], own)) if isinstance(x, Value)]
    numbers: list[Number] = [number for x in tensors for number in x.meta.numbers]
    read += [symbol for number in numbers for symbol in number.symbols]
    return [available[name] for name in dict.fromkeys(read) if name in available]
