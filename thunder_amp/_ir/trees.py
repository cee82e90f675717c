"""Walks the arguments of a torch call, and those of an op, as torch's own parser of arguments does.

Unlike torch's pytree, these enter every subclass of list, tuple and dict, and never run the code of a class that a
library has registered. They also take a fraction of its time, and run several times for each op of a trace.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def leaves(tree: Any) -> Iterator[Any]:
    """The items of nested lists, tuples and dicts."""
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(fn, item) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(fn, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return fn(tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in leaves(tree) if isinstance(x, torch.Tensor)]


def dtypes_in(tree: Any) -> list[torch.dtype]:
    return [x.dtype for x in tensors_in(tree)]


def substitute(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Like `map_leaves`, but containers that hold no tensor keep their identity and type (torch.Size, for one)."""
    if isinstance(tree, (list, tuple, dict)):
        if not tensors_in(tree):
            return tree
        if isinstance(tree, dict):
            return {key: substitute(fn, item) for key, item in tree.items()}
        items = [substitute(fn, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return fn(tree)
