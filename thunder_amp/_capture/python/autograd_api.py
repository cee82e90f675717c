"""Lookasides for autograd's Python side: custom Functions, checkpoints, gradients taken inside, and torch.func."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from thunder_amp._capture.python.literals import MISSING
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import home, is_interpreted, within
from thunder_amp._capture.python.torch_api import TorchApi
from thunder_amp._capture.tensors.checkpoint import checkpoint
from thunder_amp._capture.tensors.fakes import Input
from thunder_amp._capture.tensors.history import autograd_nodes
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError, refusal
from thunder_amp._ir import leaves
from thunder_amp._torch.autograd import HOOKS_OF_TENSOR
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.homes import FUNCTION_TRANSFORMS
from thunder_amp._torch.pytree import tree_map_only

_METHODS = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")


class AutogradApi:
    def __init__(self, machine: Machine, recorder: Recorder, torch_api: TorchApi) -> None:
        self._machine, self._guards, self._recorder, self._torch_api = machine, machine.guards, recorder, torch_api
        self._reentrant_depth = 0

    def find(self, fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if fn is getattr(torch.autograd.Function.apply, "__func__", MISSING):
            return self._apply
        if fn is torch.utils.checkpoint.checkpoint:
            return self._checkpoint
        if fn is torch.autograd.function.FunctionCtx.set_materialize_grads:
            return self._set_materialize_grads
        if fn is torch.is_grad_enabled and self._reentrant_depth and not self._is_torch_asking():
            return refusal("Asking for grad mode inside a reentrant checkpoint")
        if fn is torch.autograd.grad:
            return self._grad
        if fn is torch.autograd.graph.saved_tensors_hooks.__enter__:
            return refusal("Hooks for saved tensors")
        if type(fn) is types.FunctionType:
            if within(home(fn), FUNCTION_TRANSFORMS) and not is_interpreted(fn):
                return functools.partial(self._transform, fn)
            if fn is torch.autograd.graph.register_multi_grad_hook:
                return refusal("A hook on several gradients")
        elif type(fn) is types.BuiltinFunctionType:  # in some releases `apply` is one
            owner = fn.__self__
            if fn.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
                return functools.partial(self._apply, owner)
        elif type(fn) is types.MethodDescriptorType and fn.__name__ in ("register_hook", "register_prehook"):
            if args and isinstance(args[0], torch.autograd.graph.Node):
                return refusal("A hook on a grad_fn")
        return None

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Torch's autograd applies a twin of the Function whose methods are interpreted."""
        get = functools.partial(self._machine.attributes.get, function)
        members = {"original": function, "generate_vmap_rule": get("generate_vmap_rule")}
        for name in _METHODS:
            if (method := get(name)) is not getattr(torch.autograd.Function, name):
                interpreted = self._torch_api.inside(self._torch_api.modules, self._machine.callback(method))
                if name in ("backward", "vjp"):
                    interpreted = self._watched(interpreted)
                members[name] = staticmethod(functools.wraps(method)(self._noting_saved(interpreted)))
        twin: Any = type(function)(function.__name__, (torch.autograd.Function,), members)
        return twin.apply(*map(self._recorder.fake, args), **{key: self._recorder.fake(x) for key, x in kwargs.items()})

    def _watched(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self._guards.watch.on():
                return backward(*args)

        return call

    def _noting_saved(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if args and isinstance(ctx := args[0], torch.autograd.function.BackwardCFunction) and ctx.to_save:
                self._recorder.history.saved[ctx] = ctx.to_save
            return result

        return call

    def _set_materialize_grads(self, ctx: Any, value: bool) -> None:
        ctx.set_materialize_grads(value)
        if not value:
            self._recorder.history.sees_none.add(ctx)

    def _checkpoint(self, /, function: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._torch_api.inside(self._torch_api.modules, self._machine.callback(function))
        if "context_fn" in kwargs:
            kwargs["context_fn"] = self._machine.callback(kwargs["context_fn"])
        is_reentrant = kwargs.get("use_reentrant") is not False  # eager runs that kind without grad at first
        try:
            self._reentrant_depth += is_reentrant
            return checkpoint(self._recorder, run, *args, **kwargs)
        finally:
            self._reentrant_depth -= is_reentrant

    def _is_torch_asking(self) -> bool:
        """Its layers only choose between kernels by the answer."""
        return within(self._machine.frames.stack[-1].globals.get("__name__", ""), ("torch",))

    def _grad(self, *args: Any, **kwargs: Any) -> Any:
        """A trace's inputs have no history and no hooks, so the gradient must not depend on either."""
        self._guards.escape((args, kwargs))
        given = inspect.signature(torch.autograd.grad).bind(*args, **kwargs).arguments
        outputs, asked = ([self._recorder.fake(x) for x in leaves(given[name])] for name in ("outputs", "inputs"))
        if not all(isinstance(x, torch.Tensor) for x in (*outputs, *asked)):
            raise UnsupportedError("A gradient of or for a GradientEdge cannot be traced.")
        inputs = [source for source in self._recorder.fakes.inputs.values() if source.edge is not None]
        with no_function_modes():
            nodes = autograd_nodes(outputs)
            with_history = [source for source in inputs if source.first_grad_fn in nodes]
            for source in inputs:
                self._guards.identity_matters(source.real)  # one tensor in two places would get both gradients
                if any(x is source.fake and x.grad_fn is source.first_grad_fn for x in asked):
                    self._require_plain_gradient(source, with_history)
        return torch.autograd.grad(*args, **kwargs)

    def _require_plain_gradient(self, asked: Input, with_history: list[Input]) -> None:
        for other in with_history:
            if other is not asked:
                raise UnsupportedError(
                    f"The gradient for {asked.path} may pass through {other.path}, which was computed outside."
                )
        variable = self._guards.adopt(asked.real, asked.path).variable
        if getattr(asked.real, HOOKS_OF_TENSOR) or asked.real.retains_grad:
            raise UnsupportedError(f"The gradient for {asked.path} passes through its hook, or is retained.")
        hooked = f"{variable}.{HOOKS_OF_TENSOR} or {variable}.retains_grad"
        self._guards.require(f"not ({hooked})", f"a hook was registered on {asked.path}")

    def _transform(self, fn: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """`vmap`, `grad` and their like, or a function that they made. They must wrap fakes, never real tensors."""
        if fn.__closure__ and self._guards.source(fn) is not None:  # made outside, so what it wraps needs guards
            return self._machine.interpret(fn, args, kwargs)
        self._guards.escape((args, kwargs))
        if not fn.__closure__:
            args = tuple(map(self._interpreted, args))
            kwargs = {key: self._interpreted(arg) for key, arg in kwargs.items()}
        args, kwargs = tree_map_only(torch.Tensor, self._recorder.fake, (args, kwargs))
        return fn(*args, **kwargs)

    def _interpreted(self, value: Any) -> Any:
        return self._machine.callback(value) if callable(value) else value
