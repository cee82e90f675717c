"""Which of the transforms that people give to `thunder.jit` can work on our traces."""

from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from thunder.core.transform_common import Transform

from thunder_amp._transforms.autocast import AutocastTransform

# What code names when it tells one line of a trace from another.
_SIGNS_OF_MATCHING = frozenset({"sym", "PrimIDs", "visitor_transform"})


def prunes_the_prologue(transform: Any) -> bool:
    """These take checks out of Thunder's prologue, which our traces do not have."""
    kind = type(transform)
    return _is_thunders(kind) and kind.__name__ in ("PrunePrologueChecks", "ExtractionOnlyPrologueTransform")


def needs_thunders_symbols(transform: Any) -> bool:
    """Whether it changes modules or looks for certain symbols. In our traces it would find none, and say nothing."""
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
    methods = [x for base in classes for x in vars(base).values() if isinstance(x, FunctionType)]
    return any(not _SIGNS_OF_MATCHING.isdisjoint(_names_used(method, set())) for method in methods)


def _is_thunders(kind: type) -> bool:
    return kind.__module__.startswith("thunder.") and not kind.__module__.startswith("thunder.tests.")


def _names_used(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    """By the function, and by the functions of its own module that it calls."""
    seen.add(function)
    for name in _names_in(function.__code__):
        yield name
        called = function.__globals__.get(name)
        if isinstance(called, FunctionType) and called.__globals__ is function.__globals__ and called not in seen:
            yield from _names_used(called, seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
