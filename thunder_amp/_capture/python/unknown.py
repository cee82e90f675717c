"""The one test that a call must pass to run natively. `native.py` has the lists."""

import io
import random
import types
from typing import Any

import torch

from thunder_amp._capture.python.arrays import is_buffer
from thunder_amp._capture.python.guards import Guards
from thunder_amp._capture.python.journal import CONTAINERS
from thunder_amp._capture.python.literals import is_literal
from thunder_amp._capture.python.native import Nature, Origin, is_interpreted, is_known_package, nature_of, within
from thunder_amp._errors import UnguardableError, UnsupportedError, unguardable
from thunder_amp._ir import leaves, tensors_in
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.storage import shares_memory
from thunder_amp._torch.tracing import FakeTensor

_GENERATORS = ("_random", "numpy.random")
# No result depends on the state of their objects, or it never changes.
_HARMLESS_STATE = ("_thread", "re", "builtins", "_contextvars", "numpy", "torch", "_struct", "datetime")


def is_question(origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it asks about the process, and not about its arguments."""
    if nature_of(origin) is not Nature.QUESTION:
        return False
    values = (*args, *kwargs.values())
    if is_known_package(origin.module):
        return all(map(is_literal, values))
    return not any(isinstance(x, torch.Tensor) for x in values)


def refuse(guards: Guards, fn: Any, origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise unless it is right to make this call once, while tracing, and then to forget it."""
    if within(origin.module, ("numpy",)) and any(map(_is_present_time, leaves((args, kwargs)))):
        raise unguardable("the clock")
    if nature_of(origin) is Nature.UNKNOWN:
        if within(origin.module, ("torch", "threading")):
            raise UnsupportedError(f"A call of {origin} cannot be traced.")
        raise UnguardableError(f"It calls {origin}, whose results cannot be guarded, nor its effects repeated.")
    for value in (*args, *kwargs.values()):
        if not is_interpreted(getattr(type(value), "__next__", None)):  # else its state is read under guards
            refuse_outer_iterator(guards, value)
    if within(origin.module, _GENERATORS):
        if not _is_seeded_inside(guards, fn, origin, (*args, *kwargs.values())):
            raise UnsupportedError("A random number from Python or NumPy would be drawn once and then reused.")
    elif type(fn) is types.MethodDescriptorType and args and (source := guards.source(args[0])) is not None:
        is_watched = isinstance(args[0], (*CONTAINERS, type)) or is_buffer(args[0])
        if not (is_watched or within(origin.module, _HARMLESS_STATE)):
            raise unguardable(f"the state of {source.path}, a {type(args[0]).__name__} object")


def refuse_unseen_alias(guards: Guards, origin: Origin, args: tuple[Any, ...], result: Any) -> None:
    """`nn.Parameter(x)` and its like wrap the real `x` past every mode. The result would pass for a constant."""
    if not issubclass(type(result), torch.Tensor) or type(result) is FakeTensor or guards.source(result):
        return
    with no_function_modes():
        for source in filter(None, map(guards.source, tensors_in(args))):
            if shares_memory(result, source.value):
                raise UnsupportedError(f"{origin} makes a new tensor on the memory of {source.path}.")


def _is_present_time(value: Any) -> bool:
    return type(value) is str and value.lower() in ("now", "today")


def refuse_outer_iterator(guards: Guards, value: Any) -> None:
    if (source := guards.source(value)) is not None and hasattr(type(value), "__next__"):
        if isinstance(value, io.IOBase):
            raise unguardable(f"the file {source.path}")
        raise UnsupportedError(f"The iterator {source.path} comes from outside, and its items cannot be guarded.")


def _is_seeded_inside(guards: Guards, fn: Any, origin: Origin, values: tuple[Any, ...]) -> bool:
    """Whether it makes or uses a generator that starts from the same state in each call."""
    owner, _, name = origin.name.rpartition(".")
    if name == "__new__":  # `__init__` seeds it
        return True
    is_maker = isinstance(fn, type) or name == "default_rng"
    if not values or not (is_maker or owner):
        return False
    if values[0] is random._inst or (guards.source(values[0]) and not isinstance(values[0], CONTAINERS)):  # type: ignore[attr-defined]
        return False
    seeds = values[:1] if is_maker else values[1:2]
    return not (is_maker or name in ("seed", "__init__")) or any(seed is not None for seed in seeds)
