"""Torch calls that would fix a symbolic number, in forms that leave it a symbol."""

import functools
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch

from thunder_amp._ir import map_leaves

Tensor = torch.Tensor

_LONGEST_LIST_OF_SYMBOLS = 64  # each item takes an op
_TAKE_A_DIMENSION = (int, torch.SymInt, slice)


def make_tensor(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`torch.tensor` and its like. Torch would fix each symbol, and keep only 32 bits of an int."""
    rest, options = args, kwargs
    if fn is Tensor.new_tensor:
        rest, options = args[1:], {"dtype": args[0].dtype, "device": args[0].device}
        options |= {name: value for name, value in kwargs.items() if value is not None}
    if len(rest) == 1 and "pin_memory" not in options and (result := _from_symbols(rest[0], **options)) is not None:
        return result
    args, kwargs = map_leaves(_example_of_int, (args, kwargs))
    return fn(*args, **kwargs)


def _from_symbols(data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor | None:
    """For a symbol, or a short and flat list of numbers that holds one. None for anything else."""
    is_list = type(data) in (list, tuple) and len(data) <= _LONGEST_LIST_OF_SYMBOLS
    kinds = set(map(type, data if is_list else [data]))
    if not kinds - {int, float} or not kinds <= {int, float, torch.SymInt, torch.SymFloat}:
        return None
    has_floats = not kinds.isdisjoint((float, torch.SymFloat))
    dtype = dtype or (torch.get_default_dtype() if has_floats else torch.int64)
    if has_floats and not dtype.is_floating_point:
        return None
    # Unlike `full`, a cast gives infinity for a number that is too large, as torch.tensor does.
    exact = functools.partial(torch.full, (), dtype=torch.float64 if dtype.is_floating_point else dtype, device=device)
    tensor = torch.stack(list(map(exact, data))) if is_list else exact(data)
    return tensor.to(dtype).requires_grad_(requires_grad)


def _example_of_int(value: Any) -> Any:
    return int(value) if type(value) is torch.SymInt and value.node.has_hint() else value


def select_first(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """A tensor and an index without symbolic ints, which name the same elements."""
    items = list(index) if type(index) is tuple else [index]
    kinds = list(map(type, items))
    is_basic = {*kinds} <= {*_TAKE_A_DIMENSION, NoneType, EllipsisType} and kinds.count(EllipsisType) < 2
    skipped = tensor.ndim - sum(kind in _TAKE_A_DIMENSION for kind in kinds)  # by the ellipsis
    if torch.SymInt not in kinds or not is_basic or skipped < 0:
        return tensor, index
    dim, rest = 0, []
    for item in items:
        if type(item) in (int, torch.SymInt):
            tensor = tensor.select(dim, item)
        else:
            dim += skipped if item is ... else item is not None
            rest.append(item)
    return tensor, tuple(rest)
