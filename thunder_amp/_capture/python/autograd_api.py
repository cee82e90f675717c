"""Lookasides for autograd's Python side: custom Functions, checkpoints and torch.func."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
import torch.utils.checkpoint

from thunder_amp._capture.python.guards import MISSING
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.native import home, is_interpreted, within
from thunder_amp._capture.python.torch_api import TorchApi
from thunder_amp._capture.tensors.checkpoint import checkpoint
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._torch.pytree import tree_map_only


class AutogradApi:
    def __init__(self, machine: Machine, recorder: Recorder, torch_api: TorchApi) -> None:
        self._machine, self._guards, self._recorder, self._torch_api = machine, machine.guards, recorder, torch_api

    def find(self, fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if fn is getattr(torch.autograd.Function.apply, "__func__", MISSING):
            return self._apply
        if fn is torch.utils.checkpoint.checkpoint:
            return self._checkpoint
        if type(fn) is types.FunctionType:
            if within(home(fn), ("torch._functorch", "torch.func")) and not is_interpreted(fn):
                return functools.partial(self._transform, fn)
        elif type(fn) is types.BuiltinFunctionType:  # in some releases `apply` is one
            owner = fn.__self__
            if fn.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
                return functools.partial(self._apply, owner)
        return None

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Torch's autograd applies a twin of the Function whose methods are interpreted."""
        methods = {}
        for name in ("forward", "setup_context", "backward", "vjp"):
            method = self._machine.attributes.get(function, name)
            if method is not getattr(torch.autograd.Function, name):
                interpreted = self._torch_api.inside(self._torch_api.modules, self._machine.callback(method))
                methods[name] = staticmethod(functools.wraps(method)(interpreted))
        twin: Any = type(function)(function.__name__, (torch.autograd.Function,), methods)
        return twin.apply(*map(self._recorder.fake, args), **{key: self._recorder.fake(x) for key, x in kwargs.items()})

    def _checkpoint(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = self._torch_api.inside(self._torch_api.modules, self._machine.callback(function))
        if "context_fn" in kwargs:
            kwargs["context_fn"] = self._machine.callback(kwargs["context_fn"])
        return checkpoint(self._recorder, run, *args, **kwargs)

    def _transform(self, fn: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """`vmap`, `grad` and their like, or a function that they made. They must wrap fakes, never real tensors."""
        if fn.__closure__ and self._guards.source(fn) is not None:  # made outside, so what it wraps needs guards
            return self._machine.interpret(fn, args, kwargs)
        self._guards.escape((args, kwargs))
        if not fn.__closure__:
            args = tuple(self._machine.callback(arg) if callable(arg) else arg for arg in args)
        args, kwargs = tree_map_only(torch.Tensor, self._recorder.fake, (args, kwargs))
        return fn(*args, **kwargs)
