"""One capture from start to end: the interpreter, the recorder and the guards, wired together."""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_amp._capture.assembly import Assembly
from thunder_amp._capture.failure import Failure
from thunder_amp._capture.graph import Graphs
from thunder_amp._capture.python.autograd_api import AutogradApi
from thunder_amp._capture.python.budget import Abandoned
from thunder_amp._capture.python.builtins import Builtins
from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.floats import Floats
from thunder_amp._capture.python.guards import Guards, Source
from thunder_amp._capture.python.lookaside import Lookaside, Lookasides
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.tensor_guards import guard_input, guard_refused
from thunder_amp._capture.python.thunders_own import ThundersOwn
from thunder_amp._capture.python.torch_api import TorchApi
from thunder_amp._capture.result import Capture, OutputKind
from thunder_amp._capture.risks import Risks
from thunder_amp._capture.tensors.calls import Calls, CallSite, call_site
from thunder_amp._capture.tensors.fakes import Fakes, Input, SizeHistory, Symbolic
from thunder_amp._capture.tensors.module_hooks import RecordedHooks
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._capture.tensors.writes import is_written
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Names, Op, Site, leaves
from thunder_amp._paths import ModulePaths
from thunder_amp._policy import ModuleStack, Policy
from thunder_amp._state import ThreadState
from thunder_amp._torch.autograd import outside_functorch
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.flags import Flags
from thunder_amp._unobserved import unobserved


def capture(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    argument_names: list[str],
    history: SizeHistory,
    symbolic: Symbolic,
    arguments_vary: bool,
    policy: Policy | None,
    autograd: bool,
    record_history: bool,
    may_return_views: bool,
) -> Capture | Failure:
    """Either way no object of the user's stays changed."""
    opaque_at: set[CallSite] = set()
    first_failure = None
    varying = {*argument_names, *kwargs, "args"} if arguments_vary else set()
    while True:
        session = _Session(fn, history, symbolic, varying, policy, opaque_at, record_history)
        try:
            # In a context of its own, what the function does to context variables needs no undoing.
            captured = contextvars.copy_context().run(session.run, args, kwargs, argument_names, autograd)
            if not may_return_views and OutputKind.DIFFERENTIABLE_ALIAS in captured.output_kinds:
                raise UnsupportedError("Its results share memory, so eager code could not write into compiled ones.")
            return captured
        except Exception as error:
            first_failure = first_failure or session.failure(error)
            # A call whose backward fails on fakes is left to autograd, which runs it only if a gradient gets there.
            site = session.assembly.differentiating
            if site is None or symbolic or isinstance(error, UnsupportedError):
                return first_failure
            if (place := call_site(site, site.call)) in opaque_at:
                return first_failure
            opaque_at.add(place)
        finally:
            session.close()


class _Session:
    def __init__(
        self,
        fn: Callable[..., Any],
        history: SizeHistory,
        symbolic: Symbolic,
        varying: set[str],
        policy: Policy | None,
        opaque_at: set[CallSite],
        record_history: bool,
    ) -> None:
        self.fn, self.names = fn, Names()
        self.fakes = Fakes(self.names, history, symbolic, varying)
        self.recorder = Recorder(self.fakes, self.names, self)
        self.calls = Calls(self.recorder, self, policy, opaque_at)
        self.guards = Guards(self._symbolize, self._guard_state)
        self._floats = Floats(self.guards, self.names, self.fakes.shape_env, self.fakes.floats)
        self.machine = Machine(self.guards, self, record_history)
        self.builtins = Builtins(self.machine)
        hooks = {torch.utils.hooks.BackwardHook: functools.partial(RecordedHooks, self)}
        self.torch_api = TorchApi(self.machine, self.recorder, getattr(fn, "__self__", None), hooks, self.note_call)
        self._lookasides: list[Lookasides] = [
            ThundersOwn(),
            self.builtins,
            self.torch_api,
            AutogradApi(self.machine, self.recorder, self.torch_api),
            Graphs(self.machine, self.torch_api, self.recorder),
        ]
        self.uniform: dict[int, torch.Tensor] = {}
        self._risks = Risks()
        self._given: set[int] = set()  # the arguments, by id
        self.assembly = Assembly(self)

    # What the Python half asks for.

    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        for lookasides in self._lookasides:
            if (lookaside := lookasides.find(fn, args)) is not None:
                return lookaside
        return None

    def _symbolize(self, path: str, value: Any) -> Any:
        if type(value) is float:
            return self._floats.new(value) if self.fakes.float_varies(path, value) else value
        return self.fakes.int_at(path, value)

    def _guard_state(self, source: Source) -> None:
        self.machine.attributes.guard_state(source)

    # What the tensor half asks for.

    def op_site(self) -> Site:
        return self.calls.site()

    def site(self) -> Site:
        return self.machine.site()

    def modules(self) -> ModuleStack:
        return self.torch_api.modules

    def paths(self) -> ModulePaths:
        return self.torch_api.paths

    def own_flags(self, device_types: set[str]) -> Flags | None:
        return self.torch_api.settings.own_flags(device_types)

    def note_call(self, ops: Sequence[Op]) -> None:
        self._risks.note(ops, self.site(), self.machine.frames.stack)
        self.machine.budget.call()

    def note_failure(self, error: BaseException) -> None:
        self.machine.note_failure(error)

    def require_no_offset(self, source: Input) -> None:
        with no_function_modes():
            is_at_start = source.real.storage_offset() == 0
        code = f"{self.guards.adopt(source.real, source.path).variable}.storage_offset()"
        self.guards.require(f"{code} {'==' if is_at_start else '!='} 0", f"the offset of {source.path} changed")
        if not is_at_start:
            raise UnsupportedError(f"It uses an absolute offset into {source.path}, which is part of a larger tensor.")

    def replay(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.machine.effects.record(Effect(fn, args, kwargs))

    def for_backward(self, value: Any) -> Handle:
        return self.assembly.for_backward(value)

    def input_for(self, real: torch.Tensor) -> Input:
        if id(real) not in self.fakes.inputs:
            # A tensor that the function reached unseen, or made from a list, is held on to.
            source = self.guards.source(real) or self.guards.adopt(real, self.names.numbered("constant"))
            try:
                with outside_functorch():  # it may be first used inside vmap or grad
                    added = self.fakes.add(real, source.path)
            except UnsupportedError:
                with no_function_modes():
                    guard_refused(self.guards, source)
                raise
            with no_function_modes():
                guard_input(self.guards, source, added.value.meta)
            self.guards.originals[id(added.fake)] = real
        return self.fakes.inputs[id(real)]

    # The steps of a capture.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Autograd's threads for devices would lack the interpreter's context.
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with on_this_thread, self.machine.frames.running(), self.fakes.active(), self.recorder, self.calls:
            yield

    def _read_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        guards = self.guards
        self._given = set(map(id, leaves((args, kwargs))))
        guards.require(
            f"len(args) == {len(args)}", f"the number of arguments is no longer {len(args)}", now="len(args)"
        )
        same_keywords = f"list(kwargs) == {list(kwargs)!r}" if kwargs else "not kwargs"
        guards.require(same_keywords, "the keyword arguments differ", now="list(kwargs)", keys=list(kwargs))
        paths = [*names[: len(args)], *(f"args[{index}]" for index in range(len(names), len(args)))]
        args = tuple(guards.read(f"args[{i}]", arg, paths[i], may_vary=True) for i, arg in enumerate(args))
        kwargs = {key: guards.read(f"kwargs[{key!r}]", arg, key, may_vary=True) for key, arg in kwargs.items()}
        if isinstance(owner := getattr(self.fn, "__self__", None), torch.nn.Module):  # a decorator may hide it
            guards.read("fn.__self__", owner, "self")
        guards.read("fn", self.fn, getattr(self.fn, "__name__", "the function"), pin=True)
        return args, kwargs

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str], autograd: bool) -> Capture:
        before = ThreadState.read()
        try:
            with unobserved():
                result = self._call_function(*self._read_arguments(args, kwargs, names))
                self.torch_api.settings.end_forward()
                after = ThreadState.read()
                before.write()
                if after != before:
                    self.replay(_change_thread_state, before, after)
                captured = self.assembly.finish(result, autograd, self._given)
        except Abandoned as abandoned:
            raise abandoned.error from None
        finally:
            self.machine.effects.undo()
            self.torch_api.settings.restore()
            self.guards.arrays.restore()
            before.write()
        self.builtins.plain.guard_settings()
        self.machine.questions.guard()
        generators = self._risks.generators_to_restore(captured.forward.ops)
        return replace(captured, guards=self.guards.steps, generators=generators)

    def _call_function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with self.recording(), self.torch_api.modes.left_again():
                result = self.machine.call(self.fn, *args, **kwargs)
                self.guards.arrays.check()
                self.builtins.threads.refuse_held_locks()
        except BaseException as error:
            # Torch's own frames may hold a generator that is inside a `with`, as a checkpoint's is. It must end now.
            traceback.clear_frames(error.__traceback__)
            self.machine.note_failure(error)
            self.raise_failure()
            if not isinstance(error, (Exception, Abandoned)):
                raise UnsupportedError(f"It raises {type(error).__name__}.") from None
            raise
        self.raise_failure()
        self.guards.arrays.refuse_overlap([x.real for x in self.fakes.inputs.values() if is_written(x.fake)])
        if (site := self._risks.keep_expected()) is not None and self.fakes.any_input_is_written():
            self.machine.fail(UnsupportedError("An `except` waits for an op to fail on the values of a tensor."), site)
        return result

    def close(self) -> None:
        """Let go of the user's objects now. The collector would be late, and sees no cycle through an autograd node."""
        self.guards.forget_sources()
        for part in (self.recorder, self.fakes, self.calls, self.machine, self.torch_api, self.assembly, self):
            vars(part).clear()

    def failure(self, error: Exception) -> Failure:
        self.machine.note_failure(error)
        paths, site = self.torch_api.paths, self.assembly.differentiating or self.machine.failure_site
        outermost = {path: paths.modules[path] for path in paths.roots}
        return Failure(self.machine.failure or error, site, self.guards.steps, self.guards.constants, outermost)

    def raise_failure(self) -> None:
        """Also if the function has caught it."""
        if self.machine.interruption is not None:
            raise self.machine.interruption
        if self.machine.failure is not None:
            raise self.machine.failure from self.machine.failure.__cause__


def _change_thread_state(before: ThreadState, after: ThreadState) -> None:
    """The nesting depth is no part of a trace's key, so it is changed by as much as it was while tracing."""
    replace(after, depth=ThreadState.read().depth + after.depth - before.depth).write()
