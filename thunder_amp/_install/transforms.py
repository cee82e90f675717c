"""Which of the transforms that people give to `thunder.jit` can work on our traces."""

import contextlib
import dis
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import thunder
from thunder.core import prims
from thunder.core.symbol import Symbol
from thunder.core.transform_common import Transform

from thunder_amp._transforms import AutocastTransform

# Those of Thunder's symbols that our traces hold too, and those that transforms name only to pass them over.
_SHARED = ("CONVERT_ELEMENT_TYPE", "RETURN", "DEL", "COMMENT", "UNPACK_TRIVIAL", "UNPACK_SEQUENCE")
_SHARED_IDS = frozenset(prims.PrimIDs[name] for name in _SHARED)
_TORCH_SYMBOLS = [x for x in vars(thunder.torch).values() if isinstance(x, Symbol)]
_TORCH_IDS = frozenset(x.id for x in _TORCH_SYMBOLS if "." in str(x.id))
_TORCH_NAMES = frozenset(x.name for x in _TORCH_SYMBOLS)


def prunes_the_prologue(transform: Any) -> bool:
    """These take checks out of Thunder's prologue, which our traces do not have."""
    kind = type(transform)
    return _is_thunders(kind) and kind.__name__ in ("PrunePrologueChecks", "ExtractionOnlyPrologueTransform")


def needs_thunders_symbols(transform: Any) -> bool:
    """Whether it changes modules, or names a symbol that our traces lack. It would find none there, and say nothing."""
    if not isinstance(transform, Transform) or isinstance(transform, AutocastTransform):
        return False
    kind = type(transform)
    if kind.transform_module is not Transform.transform_module:
        return True
    # The profiling and debugging transforms treat all lines alike.
    classes = [
        x for x in kind.__mro__ if x not in Transform.__mro__ and not x.__module__.startswith("thunder.dev_utils.")
    ]
    if any(map(_is_thunders, classes)):
        return True
    members = [x for owner in (transform, *classes) for x in vars(owner).values()]
    # In a finished trace "linear" has become ATen's "addmm", and "add" lies inside a region.
    is_late = kind.transform_trace_post_optimization is not Transform.transform_trace_post_optimization
    names = _TORCH_IDS | _TORCH_NAMES if is_late else _TORCH_IDS
    return any(_is_only_thunders(x, names) for x in _reached(members, {x.__module__ for x in classes}, {}))


def raised_by(transforms: Sequence[Any], error: BaseException) -> Any:
    """The one of these transforms that was at work when `error` arose, if any was."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    others = (x for x in transforms if not isinstance(x, AutocastTransform))
    return next((x for x in others if any(x is owner for owner in owners)), None)


def _is_thunders(kind: type) -> bool:
    return kind.__module__.startswith("thunder.") and not kind.__module__.startswith("thunder.tests.")


def _is_only_thunders(value: Any, names: frozenset[str]) -> bool:
    if isinstance(value, Symbol):
        return value.id not in _SHARED_IDS and getattr(value.module, "__name__", "").startswith("thunder.")
    if isinstance(value, prims.PrimIDs):
        return value not in _SHARED_IDS
    return isinstance(value, str) and value in names


def _reached(values: Any, modules: set[str], seen: dict[int, Any]) -> Iterator[Any]:
    """`values`, the items of those that are containers, and what is named by those that are functions of `modules`."""
    for value in values:
        value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        yield value
        if isinstance(value, (list, tuple, set, frozenset, dict, FunctionType)) and id(value) not in seen:
            seen[id(value)] = value
            if not isinstance(value, FunctionType):
                yield from _reached(value.items() if isinstance(value, dict) else value, modules, seen)
            elif value.__module__ in modules:
                yield from _reached(_named_in(value.__code__, _scope_of(value)), modules, seen)


def _scope_of(function: FunctionType) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents
    return scope


def _named_in(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """Its constants, and the values of its variables and dotted names as far as they are known before it runs."""
    value = module = None
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            module = sys.modules.get(step.argval)
            value = sys.modules.get(step.argval.partition(".")[0])
        elif step.opname == "IMPORT_FROM":
            value = getattr(module, step.argval, None) or getattr(value, step.argval, None)
        elif step.opname in ("STORE_FAST", "STORE_DEREF"):
            scope = {**scope, step.argval: value}
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"):
            value = scope.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = getattr(value, step.argval, None) if inspect.ismodule(value) or value is prims.PrimIDs else None
        elif step.opname != "EXTENDED_ARG":
            value = step.argval if step.opname == "LOAD_CONST" else None
        yield from _named_in(value, scope) if isinstance(value, CodeType) else [value]
