"""The names of modules, as a Policy and the reports use them."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_BASE_CLASS = torch.nn.Module.__init__.__code__.co_filename
_DEPTH, _WIDTH = 3, 256  # how far to look for a function's modules
_DATA = frozenset({int, float, str, torch.Tensor})  # what a data set is full of


def is_method(code: CodeType) -> bool:
    """Whether this code, given a module, is the module's own work rather than nn.Module's bookkeeping."""
    takes_self = code.co_argcount > 0 and code.co_varnames[0] == "self"
    return takes_self and not code.co_name.startswith("__") and code.co_filename != _BASE_CLASS


def is_sharded(module: Any) -> bool:
    """Whether it has a fully_shard of its own. By name, since importing FSDP takes long."""
    return any(kind.__name__ == "FSDPModule" for kind in module.__class__.__mro__)


def join_paths(*paths: str | None) -> str:
    """The path of the outermost module is empty."""
    return ".".join(filter(None, paths))


class ModulePaths:
    def __init__(self) -> None:
        self.roots: list[str] = []
        self.modules: dict[str, torch.nn.Module] = {}
        self.policies: dict[str, Any] = {}  # those of the modules that were compiled with one of their own
        self.aliases: dict[str, list[str]] = {}  # for each path, all paths of the same module
        self._by_id: dict[int, list[str]] = {}  # by __dict__, which a compiled module shares with its original

    @classmethod
    def reached_by(cls, fn: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> "ModulePaths":
        """Without running `fn`: its own modules, and those that it can reach by its arguments and variables."""
        paths, owner = cls(), getattr(fn, "__self__", fn)
        if isinstance(owner, torch.nn.Module):
            paths.add(owner, "")
        variables = [*named_arguments(fn, args, kwargs or {}), *([] if paths.roots else _members("self", fn))]
        for name, module in _modules_among(variables, _DEPTH):
            if module not in paths:
                paths.add(module, name)
        return paths

    @property
    def classes(self) -> dict[str, type]:
        return {path: type(module) for path, module in self.modules.items()}

    def __contains__(self, module: torch.nn.Module) -> bool:
        return id(vars(module)) in self._by_id

    def add(self, root: torch.nn.Module, prefix: str) -> None:
        self.roots.append(prefix)
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            self.modules[path] = module
            compiler: Any = module._thunder_amp_compiler if hasattr(type(module), "_thunder_amp_compiler") else None
            if compiler is not None and compiler.options.policy:
                self.policies[path] = compiler.options.policy
            self.aliases[path] = self._by_id.setdefault(id(vars(module)), [])
            self.aliases[path].append(path)

    def of(self, module: torch.nn.Module, caller: str) -> str:
        """A shared module goes by the path that leads through its caller; an unknown one by the caller's own."""
        paths = self._by_id.get(id(vars(module)), [caller])
        return next((path for path in paths if f"{path}.".startswith(f"{caller}.")), paths[0])


def named_arguments(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        return list(signature.bind_partial(*args, **kwargs).arguments.items())
    except (TypeError, ValueError):
        return []


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _modules_among(named: Iterable[tuple[str, Any]], depth: int) -> Iterator[tuple[str, torch.nn.Module]]:
    """Those among these values, and then those among their members. Every call that runs eagerly pays for this."""
    members: list[tuple[str, Any]] = []
    for name, value in named:
        with contextlib.suppress(ReferenceError):  # a weak proxy of something that is gone
            if isinstance(value, torch.nn.Module):
                yield name, value
            elif depth > 1:
                members += itertools.islice(_members(name, value), _WIDTH)
    if members:
        yield from _modules_among(members, depth - 1)


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
    if isinstance(value, FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield variable, cell.cell_contents
        yield from ((key, value.__globals__[key]) for key in _global_names(value.__code__) if key in value.__globals__)
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), *named_arguments(value.func, value.args, value.keywords))
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in itertools.islice(items, _WIDTH):
            # An optimizer's state has the weights as its keys, and to name an item would print one.
            if not isinstance(key, torch.Tensor) and type(item) not in _DATA:
                yield f"{name}[{key!r}]", item
    elif not isinstance(value, type | ModuleType | torch.Tensor):
        yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())
