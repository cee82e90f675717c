"""Lookasides for the parts of torch that are no tensor ops: modules and global state."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed
import torch.utils.checkpoint
from torch.nn.modules import module as nn_module
from torch.overrides import has_torch_function, has_torch_function_unary, has_torch_function_variadic

from thunder_amp._capture.python.literals import is_literal
from thunder_amp._capture.python.lookaside import Lookaside, LookasideTable
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.memory import MemoryQuestions
from thunder_amp._capture.python.modes import EnteredModes
from thunder_amp._capture.python.native import home, is_interpreted, within
from thunder_amp._capture.python.reach import names_in
from thunder_amp._capture.python.seeds import Seeds
from thunder_amp._capture.python.settings import Settings
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError, refusal
from thunder_amp._ir import Op, leaves
from thunder_amp._paths import ModulePaths, is_method, is_sharded
from thunder_amp._state import KEYED_DEVICE_TYPES
from thunder_amp._torch.dynamo import OptimizedModule, is_disabled, wrapped_function
from thunder_amp._torch.homes import HIGHER_ORDER
from thunder_amp._torch.modules import (
    BACKWARD_HOOKS,
    FORWARD_HOOKS,
    GLOBAL_HOOKS,
    has_old_backward_hooks,
    outer_call,
    plain_call,
)
from thunder_amp._torch.tracing import detect_fake_mode, is_all_true

_AUTOCAST_QUERIES = (torch.is_autocast_enabled, torch.get_autocast_dtype)
_OVERRIDE_QUERIES = (has_torch_function, has_torch_function_unary, has_torch_function_variadic)
ORIGINAL = "_thunder_amp_original"  # on a compiled function: gives what it compiles


def traced_as(obj: Any, attribute: str) -> Any:
    """None. But while it is being traced, this attribute of `obj`, which then goes by the name of `obj` itself."""


def validate(valid: torch.Tensor, message: str) -> None:
    if not valid.all():
        raise ValueError(message)


def uncompiled(fn: Any) -> Any:
    """What a compiled function stands for. Inside a trace it is traced with the rest."""
    if type(fn) is not types.FunctionType:
        return None
    marks = fn.__dict__
    # functools.wraps copies these marks to every decorator further out, so ask whose code this is.
    if ORIGINAL in marks and within(home(fn), ("thunder_amp",)):
        return marks[ORIGINAL]()
    if "_lc_cd" in marks and home(fn) == "thunder":
        return marks["_lc_cd"].fn
    return wrapped_function(fn)


def _captures_variables(fn: Any) -> bool:
    """Whether it may use more than its arguments, literals and libraries. A tensor among that would get no gradient."""
    if not is_interpreted(fn):
        return isinstance(fn, (types.MethodType, functools.partial)) or is_interpreted(type(fn).__call__)
    used = [*map(fn.__globals__.get, names_in(fn.__code__)), *(fn.__defaults__ or ())]
    return bool(fn.__closure__) or not all(is_literal(x) or isinstance(x, types.ModuleType) for x in used)


class TorchApi:
    def __init__(
        self,
        machine: Machine,
        recorder: Recorder,
        root: Any,
        more: Mapping[Any, Lookaside],
        note_call: Callable[[Sequence[Op]], None],
    ) -> None:
        self._note_call = note_call
        self._machine, self._guards, self._recorder = machine, machine.guards, recorder
        self.paths = ModulePaths()
        if isinstance(root, torch.nn.Module):
            self.paths.add(root, "")
            self.modules.append(("", type(root)))
        table: dict[Any, Callable[..., Any]] = {
            outer_call: self._call_module,
            plain_call: self._call_module,
            OptimizedModule.__call__: self._call_module,
            torch.nn.Module.__getattr__: machine.attributes.member,
            torch.compiler.is_compiling: lambda: True,
            traced_as: self._traced_as,
            torch.compile: lambda fn=None, **_: fn or (lambda fn: fn),
            detect_fake_mode: lambda inputs=None: None,  # the function gets eager's answer, as from `type(x)`
            is_all_true: self._all_true,
            # Torch shows a function mode no call of these on a plain tensor.
            torch.Tensor.set_: refusal("Tensor.set_"),
            torch.Tensor.__reduce_ex__: refusal("Copying or pickling a tensor"),
            **{fn: functools.partial(self._autocast_query, fn) for fn in _AUTOCAST_QUERIES},
            **{fn: functools.partial(self._has_torch_function, fn) for fn in _OVERRIDE_QUERIES},
        }
        self.settings, self.modes = Settings(machine), EnteredModes(machine)
        parts = (self.settings, self.modes, Seeds(machine, recorder), MemoryQuestions(machine, recorder))
        self._table = LookasideTable(table, *(part.table() for part in parts), more)

    @property
    def modules(self) -> list[tuple[str, type]]:
        return self._machine.modules

    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        if (lookaside := self._table.get(fn)) is not None:
            return lookaside
        self.settings.notice(fn)
        if type(fn) is torch.jit.ScriptFunction:
            return functools.partial(self._scripted, fn)
        if type(fn) is types.FunctionType and is_disabled(fn):
            if fn is torch.Tensor.resize_:  # the weight cache has wrapped it, for the sake of real tensors
                return self._machine.callback(inspect.unwrap(fn))
            raise UnsupportedError(f"{fn.__name__} is marked with torch.compiler.disable.")
        if (original := uncompiled(fn)) is not None:
            if getattr(getattr(fn, "_lc_cd", None), "compile_options", {}).get("policy"):
                raise UnsupportedError(
                    f"{fn.__name__} was compiled with a Policy, which cannot hold inside another compiled function. "
                    "Give the policy to the outer one."
                )
            self._machine.guards.escape(fn, pin=True)
            self._guards.adopt(
                getattr(original, "__self__", original), getattr(original, "__name__", "the compiled function")
            )
            return self._machine.callback(original)
        if type(fn) is types.FunctionType:
            if within(home(fn), HIGHER_ORDER):
                return functools.partial(self._higher_order, fn)
            if args and issubclass(type(args[0]), torch.nn.Module) and is_method(fn.__code__) and is_interpreted(fn):
                return self._method(fn, args[0])
        return None

    def _higher_order(self, fn: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """`torch.cond`, `associative_scan` and their like stay one call, which runs its callbacks each time."""
        self._guards.escape((args, kwargs), pin=True)
        for callback in filter(callable, leaves((args, kwargs))):
            if _captures_variables(callback):
                raise UnsupportedError(f"{fn.__name__} gets a function that captures variables. Pass them as operands.")
        return torch.overrides.handle_torch_function(fn, (), *args, **kwargs)

    def _scripted(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Torch shows a function mode no call of a TorchScript function, which would then get the real tensors."""
        self._guards.escape((fn, args, kwargs), pin=True)
        return torch.overrides.handle_torch_function(fn, (), *args, **kwargs)

    def _traced_as(self, obj: Any, attribute: str) -> Any:
        value, source = getattr(obj, attribute), self._guards.source(obj)
        return value if source is None else self._guards.read(f"{source.variable}.{attribute}", value, source.path)

    def _path_of(self, module: torch.nn.Module) -> str:
        if module not in self.paths and (source := self._guards.source(module)) is not None:
            self.paths.add(module, source.path)
        return self.paths.of(module, self.modules[-1][0] if self.modules else "")

    def inside(self, modules: list[tuple[str, type]], fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a part of these modules' code, even when the backward calls it."""
        modules = list(modules)

        def call(*args: Any, **kwargs: Any) -> Any:
            outer, self._machine.modules = self.modules, list(modules)
            try:
                return fn(*args, **kwargs)
            finally:
                self._machine.modules = outer

        return call

    def _method(self, fn: types.FunctionType, module: torch.nn.Module) -> Callable[..., Any] | None:
        """`head.forward(x)` and `head.predict(x)` run in `head` as much as `head(x)` does."""
        path = self._path_of(module)
        if module not in self.paths or (self.modules and self.modules[-1][0] == path):
            return None
        modules = [*self.modules, (path, type(module))]
        return self.inside(modules, lambda *args, **kwargs: self._machine.interpret(fn, args, kwargs))

    def _has_hooks(self, module: torch.nn.Module, kinds: tuple[str, ...]) -> bool:
        guards, namespace = self._guards, self._machine.attributes.namespace(module) or {}
        source = guards.source(namespace)
        found = []
        for kind in kinds:
            found.append(self._machine.load_global(vars(nn_module), GLOBAL_HOOKS[kind]))
            if source is None or namespace[kind] or kind in source.items:
                found.append(guards.item(namespace, kind))
            else:  # the usual case, in one line
                guards.require(f"not {source.variable}[{kind!r}]", f"a hook was registered on {source.path}")
        for hooks in found:
            self._machine.reveal(hooks)
        return any(found)

    def _call_module(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        machine = self._machine
        path = self._path_of(module)
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise UnsupportedError(
                f"{path} is a DistributedDataParallel, which must run outside the trace. Compile the module, not a "
                "function that calls it: thunder_amp.jit(model)."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError("A TorchScript module cannot be traced.")
        if is_sharded(module):
            raise UnsupportedError(
                f"{path} has a fully_shard of its own, which must run outside the trace. Compile each sharded block, "
                "not the model around them: model.layers[i] = thunder_amp.jit(model.layers[i])."
            )
        self.modules.append((path, type(module)))
        try:
            # Without grad mode a full backward hook does nothing, so inference is spared their guards.
            may_matter = torch.is_grad_enabled() or has_old_backward_hooks(module)
            has_backward_hooks = may_matter and self._has_hooks(module, BACKWARD_HOOKS)
            if has_backward_hooks and has_old_backward_hooks(module):
                raise UnsupportedError(
                    f"{path} has a hook from the deprecated register_backward_hook. Use register_full_backward_hook."
                )
            if has_backward_hooks or self._has_hooks(module, FORWARD_HOOKS):
                return machine.interpret(plain_call, (module, *args), kwargs)  # type: ignore[arg-type]
            return machine.call(machine.attributes.get(module, "forward"), *args, **kwargs)
        except Exception as error:
            machine.note_failure(error)  # while the module is still known
            raise
        finally:
            self.modules.pop()

    def _all_true(self, valid: torch.Tensor) -> Any:
        """A distribution only asks in order to raise, so its check becomes a line of the trace."""
        stack = self._machine.frames.stack
        if not stack or stack[-1].globals.get("__name__") != "torch.distributions.distribution":
            return is_all_true(valid)
        owners = (type(x) for frame in reversed(stack) for x in frame.localsplus[:1])
        name = next((x.__name__ for x in owners if issubclass(x, torch.distributions.Distribution)), "a distribution")
        message = f"{self._machine.site()}: a parameter or a value is outside the range that {name} allows"
        self._recorder.emit(validate, (self._recorder.fake(valid), message), None, keep=True)
        self._note_call(self._recorder.ops[-1:])
        return True

    def _autocast_query(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = (*args, *kwargs.values(), "cuda")[0]
        return fn(*args, **kwargs) if device in KEYED_DEVICE_TYPES else self._machine.questions.ask(fn, args, kwargs)

    def _has_torch_function(self, fn: Callable[..., bool], *args: Any) -> bool:
        """A functional is interpreted for the sake of its callback, and must not hand itself to our function mode."""
        stack = self._machine.frames.stack
        if stack and stack[-1].globals is vars(torch.nn.functional):
            return False
        return bool(self._machine.natively(fn, args, {}))
