"""A compiled module: a twin of the user's module that shares all its state and differs only in `forward`."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thunder_amp._jit.compiler import Compiler
from thunder_amp._jit.function import wrap
from thunder_amp._jit.options import Options

# What `thunder.last_traces` and our own reports look for.
_FORWARDED = ("_lc_cd", "_lc_cs", "_lc_transforms", "_thunder_amp_compiler")


class CompiledModule:
    """Mixed into the module's own class. Twin and original have one `__dict__`, so neither can fall behind."""

    __slots__ = ()
    _original: torch.nn.Module
    _compiled_forward: Any
    _forward_override: Any

    @property
    def forward(self) -> Any:
        return self._forward_override or self._compiled_forward

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":  # trainers wrap it; the original must not get the wrapper, which calls the twin
            object.__setattr__(self, "_forward_override", value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "forward":
            self.forward = None  # type: ignore[misc]
        else:
            super().__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile_module, (self._original, self._compiled_forward._thunder_amp_compiler.options.given)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # The options are shared: transforms and executors are no part of a module's state.
        return compile_module(copy.deepcopy(self._original, memo), self.__reduce_ex__(None)[1][1])


for _name in _FORWARDED:
    setattr(CompiledModule, _name, property(lambda self, name=_name: getattr(self._compiled_forward, name)))  # type: ignore[misc]


@functools.cache
def _twin_class(kind: type) -> type:
    slots = ("_original", "_compiled_forward", "_forward_override")
    namespace = {
        "__slots__": slots,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
    }
    # Libraries read a model's signature from its class.
    return type(kind)(kind.__name__, (CompiledModule, kind), namespace)  # type: ignore[misc]


def original_of(module: torch.nn.Module) -> torch.nn.Module:
    return module._original if isinstance(module, CompiledModule) else module


def compile_module(module: torch.nn.Module, given: Mapping[str, Any]) -> torch.nn.Module:
    module = original_of(module)
    compiler = Compiler(Options.parse(module, given), type(module).__name__)
    twin: torch.nn.Module = object.__new__(_twin_class(type(module)))
    target: Callable[[], Any] = functools.partial(getattr, module, "forward")
    state = {"__dict__": module.__dict__, "_original": module, "_forward_override": None}
    for name, value in {**state, "_compiled_forward": wrap(compiler, module.forward, target)}.items():
        object.__setattr__(twin, name, value)
    return twin
