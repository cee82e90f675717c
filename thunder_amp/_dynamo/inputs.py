"""What Dynamo knows about a graph's inputs: where they come from and which of their sizes vary."""

import operator
from typing import Any

import torch

from thunder_amp._capture import SizeHistory, strides_path
from thunder_amp._dynamo.places import Place
from thunder_amp._torch.dynamo import source_of

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def _placeholders(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def names(module: torch.fx.GraphModule, place: Place) -> list[str]:
    """A distinct path for each input, as `thunder_amp.jit` would name it."""
    found: dict[str, None] = {}
    for node in _placeholders(module):
        source = source_of(node)
        path = node.name if source is None or not _is_tensor(node) else place.path(source)
        found[path if path and path not in found else node.name] = None
    return list(found)


def _is_tensor(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)


def varying_sizes(module: torch.fx.GraphModule, names: list[str]) -> SizeHistory:
    """A made-up past in which Dynamo's symbolic sizes have changed, so that the first compilation serves them all."""
    earlier: dict[Any, int] = {}  # sizes that Dynamo holds equal have changed in step, and so share a symbol

    def past(sizes: Any) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        varies = [isinstance(x, torch.SymInt) and bool(x.node.expr.free_symbols) for x in sizes]
        values = [
            earlier.setdefault(x.node.expr, -1 - len(earlier)) if flag else int(x)
            for x, flag in zip(sizes, varies, strict=True)
        ]
        return tuple(values), tuple(varies)

    sizes = {}
    for node, name in zip(_placeholders(module), names, strict=True):
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymInt):
            sizes[name] = past([example])
        elif isinstance(example, torch.Tensor) and example.layout is torch.strided and not example.is_nested:
            sizes[name], sizes[strides_path(name)] = past(example.shape), past(example.stride())
    return sizes


def unwrap_floats(module: torch.fx.GraphModule) -> set[int]:
    """Make the graph take Python floats again where it needs their values, and return those inputs' positions.

    Dynamo passes a float that may vary as a tensor, and reads it with `item()`. That suits arithmetic on tensors,
    which then never compiles again. But a dropout rate or an epsilon decides what torch does.
    """
    positions = set()
    for position, node in enumerate(_placeholders(module)):
        reads = list(node.users)
        is_float = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) and _is_tensor(node)
        if not (is_float and all(read.op == "call_method" and read.target == "item" for read in reads)):
            continue
        if all(use.target in _ARITHMETIC and _is_tensor(use) for read in reads for use in read.users):
            continue
        for read in reads:
            read.replace_all_uses_with(node)
            module.graph.erase_node(read)
        positions.add(position)
    if positions:
        module.recompile()
    return positions
