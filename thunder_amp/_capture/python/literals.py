"""Values that never change, and so are guarded by comparing them."""

import datetime
import enum
import numbers
import pathlib
import re
from types import CodeType
from typing import Any

import numpy as np
import torch

MISSING: Any = object()  # what a look-up gives that finds nothing
COMPARED = {int, float, complex, str, bytes, range, torch.device, torch.Size, torch.finfo, torch.iinfo, re.Pattern}
SINGLETONS = {
    type(None),
    bool,
    type(...),
    type(NotImplemented),
    torch.dtype,
    torch.layout,
    torch.memory_format,
    CodeType,
}
NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
LARGEST_SYMBOL = 2**46  # a larger int stays a constant
_VALUE_TYPES = (numbers.Number, str, bytes, datetime.date, datetime.timedelta)


def is_literal(value: Any) -> bool:
    """Whether `value` can never change, so that comparing it once says all about it."""
    kind = type(value)
    if kind is torch.Size:
        return all(type(size) is int for size in value)
    if kind in COMPARED or kind in SINGLETONS or issubclass(kind, (enum.Enum, pathlib.PurePath)):
        return True
    if issubclass(kind, _VALUE_TYPES):
        return not getattr(value, "__dict__", None)
    if kind is slice:
        return is_literal((value.start, value.stop, value.step))
    if kind in (tuple, frozenset):
        return all(map(is_literal, value))
    return issubclass(kind, (np.generic, np.dtype))


def concrete(value: Any) -> Any:
    """`value` with its symbolic numbers fixed, for code that would otherwise print their names."""
    kind = type(value)
    if kind in NUMBER_TYPES:
        return NUMBER_TYPES[kind](value)
    if kind is dict:
        return {key: concrete(item) for key, item in value.items()}
    return kind(map(concrete, value)) if kind in (tuple, list, torch.Size) else value


def same(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (repr(a) == repr(b) and (a == b or a != a))
