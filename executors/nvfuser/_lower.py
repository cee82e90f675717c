"""Lowers ATen to Thunder's prims by running it on fake tensors, decomposing each operator until it is a prim."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from thunder_amp.executors.nvfuser._decompose import decomposition
from thunder_amp.executors.nvfuser._prims import RULES, Unsupported

_DTYPES = {torch.bool, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64}
_MAX_RANK = 8


@dataclass(frozen=True)
class Step:
    """One call of a prim. Fake tensors name the values."""

    prim: PrimIDs
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Tensor

    def reads(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))


def _check(tensor: Tensor) -> None:
    if tensor.device.type != "cuda" or tensor.dtype not in _DTYPES or tensor.ndim > _MAX_RANK:
        raise Unsupported(f"a {tensor.ndim}-dimensional {tensor.dtype} tensor on {tensor.device}")
    if statically_known_true(tensor.numel() == 0):
        raise Unsupported("an empty tensor")


class _Lowering(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a question about a tensor, such as its device
            return op(*args, **kwargs)
        if op in RULES:
            out = op(*args, **kwargs)
            for leaf in tree_leaves((args, out)):
                if isinstance(leaf, Tensor):
                    _check(leaf)
            self.steps.append(Step(*RULES[op](out, *args, **kwargs), out))
            return out
        if op._schema.is_mutable:
            raise Unsupported(str(op))
        with self:
            out = (decomposition(op) or op.decompose)(*args, **kwargs)
        if out is NotImplemented:
            raise Unsupported(str(op))
        return out


def lower(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[Step], Any]:
    """The prims that `fn(*inputs)` runs, and its result."""
    fake_mode = detect_fake_mode(list(inputs)) or FakeTensorMode()
    with torch.no_grad(), torch._C._DisableAutocast(), fake_mode, enable_python_dispatcher(), _Lowering() as lowering:
        result = fn(*inputs)
    return lowering.steps, result


def can_lower(op: OpOverload, args: tuple, kwargs: dict) -> bool:
    try:
        lower(lambda *_: op(*args, **kwargs), tree_leaves((args, kwargs)))
    except Exception:  # decompositions refuse arguments in many ways; torch's own kernel then runs, or explains
        return False
    return True
