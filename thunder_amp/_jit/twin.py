"""The class of a compiled module: a twin of the user's module that shares all its state and differs only in `forward`.

Inside another trace this file is interpreted like the user's own code.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn

import torch

from thunder_amp._capture import traced_as
from thunder_amp._errors import UnsupportedError
from thunder_amp._torch.frames import CALL_OVERRIDE
from thunder_amp._torch.modules import PLAIN_CALL, REPLICATE
from thunder_amp._torch.tracing import TracingContext

_set_class = vars(object)["__class__"].__set__


@torch.compiler.disable
def _outside_dynamo(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside a `torch.compile`, a compiled module is a graph break."""
    return call(*args, **kwargs)


class CompiledModule:
    """Mixed into the module's own class. Twin and original have one `__dict__`, so neither can fall behind."""

    __slots__ = ("_twin_original", "_twin_forward", "_twin_override", CALL_OVERRIDE)
    _twin_original: Any
    _twin_forward: Any
    _twin_override: Any  # trainers wrap `forward`; the original must not get the wrapper, which calls the twin

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(model)(config)`, and class methods such as `from_pretrained`, make a plain module."""
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The user's hook must not run for a twin's class: it may need arguments, or register the class by name."""

    # Parametrizations, lazy modules and fully_shard derive a class from this one, and assign it.
    @property  # type: ignore[override]
    def __class__(self) -> type:
        _follow_original(self)
        # Dynamo finds methods through `__class__`, and would inline the original's forward.
        return type(self if TracingContext.try_get() else self._twin_original)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        if issubclass(kind, CompiledModule):
            raise UnsupportedError(
                f"{kind.__name__} derives from a compiled module's type. Derive it from module.__class__, or change "
                "the class before compiling."
            )
        self._twin_original.__class__ = kind
        _follow_original(self)

    # What `thunder.last_traces` and our own reports look for.
    _lc_cd = property(attrgetter("_twin_forward._lc_cd"))
    _lc_cs = property(attrgetter("_twin_forward._lc_cs"))
    _lc_transforms = property(attrgetter("_twin_forward._lc_transforms"))
    _thunder_amp_compiler = property(attrgetter("_twin_forward._thunder_amp_compiler"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._twin_original, name)  # its class may have changed

    # Torch keeps some of a module's state in tables keyed by the module; that of fully_shard, for one.
    def __hash__(self) -> int:
        return hash(self._twin_original)

    def __eq__(self, other: object) -> bool:
        return self._twin_original == original_of(other)


class _Forward(property):
    """A method that the shared `__dict__` cannot hide, and that assignments to it do not reach."""

    def __init__(self, like: Callable[..., Any]) -> None:
        @functools.wraps(like, updated=())  # libraries read a model's signature from its class
        def forward(twin: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
            original = traced_as(twin, "_twin_original")  # an outer trace takes it in with the rest
            return (twin._twin_forward if original is None else original.forward)(*args, **kwargs)

        def get(twin: CompiledModule) -> Any:
            return twin._twin_override or types.MethodType(forward, twin)

        def assign(twin: CompiledModule, value: Any = None) -> None:
            # accelerate takes its wrappers off by following `__wrapped__`, which leads past ours to the class's own.
            function = getattr(value, "__func__", None)
            restored = function in (forward, inspect.unwrap(forward)) and value.__self__ is twin
            object.__setattr__(twin, "_twin_override", None if restored else value)

        super().__init__(get, assign, assign)
        self.unbound, self.bind = forward, get

    def __get__(self, twin: Any, kind: type | None = None) -> Any:
        return self.unbound if twin is None else self.bind(twin)


def _follow_original(twin: CompiledModule) -> None:
    kind: Any = type(twin._twin_original)
    if type(twin).__bases__[1] is not kind:
        _set_class(twin, _twin_class(type(twin).__bases__[0], kind))


def _plain_call(twin: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
    call = getattr(super(CompiledModule, twin), PLAIN_CALL)
    return _outside_dynamo(call, args, kwargs) if torch.compiler.is_dynamo_compiling() else call(*args, **kwargs)


def _replicate(twin: CompiledModule) -> NoReturn:
    raise UnsupportedError("DataParallel cannot replicate a compiled module. Use DistributedDataParallel.")


def _generate(like: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(like)
    def generate(twin: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        with twin._twin_forward.generating():
            return like(twin, *args, **kwargs)

    return generate


# Weak, since the class of a parametrized module holds that module.
_twin_classes: weakref.WeakValueDictionary[tuple[type, int], type] = weakref.WeakValueDictionary()


def _twin_class(base: type, kind: type) -> type:
    return _twin_classes.get((base, id(kind))) or _twin_classes.setdefault((base, id(kind)), _derive(base, kind))


def _derive(base: type, kind: Any) -> type:
    if any(vars(parent).get("__slots__") for parent in kind.__mro__):
        raise UnsupportedError(f"{kind.__name__} keeps state in __slots__. Compile its forward: jit(module.forward).")
    namespace: dict[str, Any] = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "forward": _Forward(kind.forward),
        PLAIN_CALL: _plain_call,
        REPLICATE: _replicate,
    }
    if isinstance(getattr(kind, "generate", None), types.FunctionType):
        namespace["generate"] = _generate(kind.generate)
    if issubclass(kind, torch.fx.GraphModule):  # it writes its new forward into the class that it is called on
        namespace["recompile"] = property(attrgetter("_twin_original.recompile"))
    return type(kind)(kind.__name__, (base, kind), namespace)


def make_twin(base: Any, module: Any, forward: Callable[..., Any]) -> torch.nn.Module:
    kind: Any = type(module)
    twin: torch.nn.Module = object.__new__(_twin_class(base, kind))
    state = {"__dict__": module.__dict__, "_twin_original": module, "_twin_forward": forward, "_twin_override": None}
    state[CALL_OVERRIDE] = None  # its own, so that a detour of the original's calls does not take the twin's
    for name, value in state.items():
        object.__setattr__(twin, name, value)
    return twin


def original_of(module: Any) -> Any:
    return module._twin_original if isinstance(module, CompiledModule) else module
