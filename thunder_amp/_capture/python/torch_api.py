"""Lookasides for the parts of torch that are no tensor ops: modules, autograd Functions, checkpoints, global state."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
import torch.utils.checkpoint
from torch.nn.modules import module as nn_module

from thunder_amp._capture.python.guards import MISSING, is_literal
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import home, within
from thunder_amp._capture.tensors.checkpoint import checkpoint
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import USE_DYNAMO, UnsupportedError
from thunder_amp._state import KEYED_DEVICE_TYPES, plain_tensors

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_DISTRIBUTED_QUERIES = ("is_available", "is_initialized", "get_rank", "get_world_size", "get_backend")
ORIGINAL = "_thunder_amp_original"  # on a compiled function: gives what it compiles


def _uncompiled(fn: Any) -> Any:
    """What a compiled function stands for. Inside a trace it is traced with the rest."""
    if type(fn) is not types.FunctionType:
        return None
    marks = fn.__dict__
    # functools.wraps copies these marks to every decorator further out, so ask whose code this is.
    if ORIGINAL in marks and within(home(fn), ("thunder_amp",)):
        return marks[ORIGINAL]()
    if "_lc_cd" in marks and home(fn) == "thunder":
        return marks["_lc_cd"].fn
    return marks.get("_torchdynamo_orig_callable") if within(home(fn), ("torch._dynamo",)) else None


class TorchApi:
    def __init__(self, machine: Machine, recorder: Recorder, root: Any) -> None:
        self._machine, self._guards, self._recorder = machine, machine.guards, recorder
        self.modules: list[tuple[str, type]] = []
        self._paths: dict[int, str] = {}
        if isinstance(root, torch.nn.Module):
            self._name_modules(root, "")
            self.modules.append(("", type(root)))
        table: dict[Any, Callable[..., Any]] = {
            torch.nn.Module._wrapped_call_impl: self._call_module,
            torch.nn.Module._call_impl: self._call_module,
            torch.nn.Module.__getattr__: machine.attributes.member,
            torch.autograd.Function.apply.__func__
            if hasattr(torch.autograd.Function.apply, "__func__")
            else self: self._apply,
            torch.utils.checkpoint.checkpoint: self._checkpoint,
            torch.compiler.is_compiling: lambda: True,
            torch.compile: lambda fn=None, **_: fn or (lambda fn: fn),
            torch.manual_seed: functools.partial(self._in_order, torch.manual_seed, torch.default_generator),
            torch.Generator: self._generator,
            torch.Generator.manual_seed: lambda generator, seed: self._in_order(
                torch.Generator.manual_seed, generator, generator, seed
            ),
            **{
                fn: functools.partial(self._autocast_query, fn)
                for fn in (torch.is_autocast_enabled, torch.get_autocast_dtype)
            },
            **{
                fn: functools.partial(self._refuse, f"{fn.__name__}()")
                for fn in (torch.get_rng_state, torch.set_rng_state, torch.random.fork_rng, torch.seed)
                + (torch.Generator.get_state, torch.Generator.set_state, torch.cuda.stream, torch.cuda.set_stream)
            },
        }
        self._table = {id(fn): (fn, lookaside) for fn, lookaside in table.items()}

    def find(self, fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if id(fn) in self._table:
            return self._table[id(fn)][1]
        if (original := _uncompiled(fn)) is not None:
            self._machine.guards.escape(fn, pin=True)
            self._guards.adopt(
                getattr(original, "__self__", original), getattr(original, "__name__", "the compiled function")
            )
            return self._machine.callback(original)
        if type(fn) is types.FunctionType:
            module = home(fn)
            if within(module, ("torch.distributed",)) and not within(
                module, ("torch.distributed.algorithms._checkpoint",)
            ):
                return self._distributed(fn, module)
            if within(module, ("torch._functorch", "torch.func")) and not fn.__closure__:
                return lambda *args, **kwargs: fn(*map(self._traced, args), **kwargs)
        elif type(fn) is types.BuiltinFunctionType:
            owner = fn.__self__
            if fn.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
                return functools.partial(self._apply, owner)
            if fn.__name__.startswith("_get_") and not args and getattr(fn, "__module__", None) == "torch._C":
                return functools.partial(self._setting, fn)
        return None

    def _traced(self, value: Any) -> Any:
        return self._machine.callback(value) if callable(value) else value

    def _name_modules(self, root: torch.nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self._paths.setdefault(id(module), path)

    def _has_hooks(self, module: torch.nn.Module, kinds: tuple[str, ...]) -> bool:
        guards, namespace = self._guards, self._machine.attributes.namespace(module) or {}
        source = guards.source(namespace)
        found = []
        for kind in kinds:
            found.append(self._machine.load_global(vars(nn_module), f"_global{kind}"))
            if source is None or namespace[kind] or kind in source.items:
                found.append(guards.item(namespace, kind))
            else:  # the usual case, in one line
                guards.require(f"not {source.variable}[{kind!r}]", f"a hook was registered on {source.path}")
        for hooks in found:
            self._machine.reveal(hooks)
        return any(found)

    def _call_module(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        machine = self._machine
        if id(module) not in self._paths and (source := self._guards.source(module)) is not None:
            self._name_modules(module, source.path)
        path = self._paths.get(id(module), self.modules[-1][0] if self.modules else "")
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
            raise UnsupportedError(
                f"{path} has a fully_shard of its own, which must run outside the trace. Compile each sharded block, "
                "not the model around them: model.layers[i] = thunder_amp.jit(model.layers[i])."
            )
        self.modules.append((path, type(module)))
        try:
            if self._has_hooks(module, _BACKWARD_HOOKS):
                raise UnsupportedError(
                    f"{path} has a backward hook. Put it on the compiled module itself, or on a tensor. {USE_DYNAMO}"
                )
            if self._has_hooks(module, _FORWARD_HOOKS):
                return machine.interpret(torch.nn.Module._call_impl, (module, *args), kwargs)  # type: ignore[arg-type]
            return machine.call(machine.attributes.get(module, "forward"), *args, **kwargs)
        finally:
            self.modules.pop()

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Torch's autograd applies a twin of the Function whose methods are interpreted."""
        methods = {}
        for name in ("forward", "setup_context", "backward", "vjp"):
            method = self._machine.attributes.get(function, name)
            if method is not getattr(torch.autograd.Function, name):
                methods[name] = staticmethod(functools.wraps(method)(self._machine.callback(method)))
        twin: Any = type(function)(function.__name__, (torch.autograd.Function,), methods)
        return twin.apply(*map(self._recorder.fake, args), **{key: self._recorder.fake(x) for key, x in kwargs.items()})

    def _checkpoint(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        modules = list(self.modules)

        def run(*args: Any, **kwargs: Any) -> Any:
            outer, self.modules = self.modules, list(modules)  # the recomputation happens in the backward
            try:
                return self._machine.call(function, *args, **kwargs)
            finally:
                self.modules = outer

        if "context_fn" in kwargs:
            kwargs["context_fn"] = self._machine.callback(kwargs["context_fn"])
        return checkpoint(self._recorder, run, *args, **kwargs)

    def _in_order(self, fn: Callable[..., Any], result: Any, *args: Any) -> Any:
        """A call that matters to the random ops around it becomes a line of the trace."""
        self._guards.escape(args, pin=True)
        self._recorder.emit(fn, args, None, name=self._recorder.names.like(fn.__name__), keep=True)
        return result

    def _generator(self, *args: Any, **kwargs: Any) -> torch.Generator:
        generator = torch.Generator(*args, **kwargs)
        self._in_order(torch.Generator.manual_seed, None, generator, generator.initial_seed())
        return generator

    def _autocast_query(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = (*args, *kwargs.values(), "cuda")[0]
        if device not in KEYED_DEVICE_TYPES:
            with self.outer_autocast():
                self._guards.read(f"{self._guards.constant(fn)}({device!r})", fn(device), f"{fn.__name__}({device!r})")
        return fn(*args, **kwargs)

    outer_autocast: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def _setting(self, getter: Callable[[], Any]) -> Any:
        if is_literal(value := getter()) and self._machine.created.get(id(getter), MISSING) is MISSING:
            self._machine.created[id(getter)] = getter  # later reads may see the function's own setting
            self._guards.read(f"{self._guards.constant(getter)}()", value, getter.__name__.removeprefix("_get_"))
        return value

    def _distributed(self, fn: types.FunctionType, module: str) -> Callable[..., Any]:
        if fn.__name__ not in _DISTRIBUTED_QUERIES:
            return functools.partial(self._refuse, f"{module}.{fn.__name__}, which talks to other processes,")

        def query(*args: Any, **kwargs: Any) -> Any:
            self._guards.escape((args, kwargs), pin=True)
            with plain_tensors():
                ask = functools.partial(fn, *args, **kwargs)
                return self._guards.read(f"{self._guards.constant(ask)}()", ask(), f"{fn.__name__}()")

        return query

    def _refuse(self, what: str, /, *_: Any, **__: Any) -> None:
        raise UnsupportedError(f"{what} cannot be traced. {USE_DYNAMO}")
