"""Lowers ATen to Thunder's prims by running it on fake tensors, decomposing each operator until it is a prim."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from thunder_amp._torch.dispatch import OpOverload, TorchDispatchMode, no_autocast, python_dispatcher
from thunder_amp._torch.overloads import schema_of
from thunder_amp._torch.pytree import tree_leaves
from thunder_amp._torch.storage import shares_memory
from thunder_amp._torch.tracing import FakeTensorMode, detect_fake_mode
from thunder_amp.executors.nvfuser._decompose import decomposition
from thunder_amp.executors.nvfuser._prims import RULES, Unsupported

aten, prims = torch.ops.aten, torch.ops.prims

_DTYPES = {torch.bool, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64}
_MAX_RANK = 8


@dataclass(frozen=True)
class PrimCall:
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


class _PrimRecorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._inputs = [x for x in inputs if isinstance(x, Tensor)]
        self.steps: list[PrimCall] = []
        self.assertions: list[tuple[Tensor, str]] = []
        self._reshaped: dict[int, Tensor] = {}  # by the id of a reshape's result, what was first reshaped

    def _sum(self, x: Tensor, dims: Sequence[int]) -> Tensor | None:
        """A sum over the leading dimensions of a reshape, such as a bias's gradient, as one over its source.

        nvFuser will not put such a reshape into one kernel with the sum.
        """
        source, kept = self._reshaped.get(id(x)), x.ndim - len(dims)
        if source is None or sorted(dims) != list(range(len(dims))) or source.ndim <= kept:
            return None
        leading = source.ndim - kept
        if not statically_known_true(sym_eq(tuple(source.shape[leading:]), tuple(x.shape[len(dims) :]))):
            return None
        with self:
            total: Tensor = prims.sum(source.to(x.dtype), list(range(leading)))
        return total

    def _record(self, step: PrimCall) -> None:
        self.steps.append(step)
        # The reshape of an input happens on the host, and is no obstacle.
        if step.prim is PrimIDs.RESHAPE and not any(shares_memory(step.out, x) for x in self._inputs):
            self._reshaped[id(step.out)] = self._reshaped.get(id(step.args[0]), step.args[0])
        elif step.prim is PrimIDs.CONVERT_ELEMENT_TYPE and id(step.args[0]) in self._reshaped:
            source = self._reshaped[id(step.args[0])]
            if source.dtype == step.args[0].dtype:  # one conversion can be repeated on the source; a chain may round
                self._reshaped[id(step.out)] = source

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a question about a tensor, such as its device
            return op(*args, **kwargs)
        if op is aten._assert_async.msg:
            self.assertions.append(args)
            return None
        if op is prims.sum.default and (total := self._sum(*args)) is not None:
            return total
        if op in RULES:
            out = op(*args, **kwargs)
            for leaf in tree_leaves((args, out)):
                if isinstance(leaf, Tensor):
                    _check(leaf)
            self._record(PrimCall(*RULES[op](out, *args, **kwargs), out))
            return out
        if schema_of(op).is_mutable:
            raise Unsupported(str(op))
        with self:
            out = (decomposition(op) or op.decompose)(*args, **kwargs)
        if out is NotImplemented:
            raise Unsupported(str(op))
        return out


def lower(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[PrimCall], Any, list[tuple[Tensor, str]]]:
    """The prims that `fn(*inputs)` runs, its result, and the flags that it asserts, each with its message."""
    fake_mode = detect_fake_mode(list(inputs)) or FakeTensorMode()
    lowering = _PrimRecorder(inputs)
    with torch.no_grad(), no_autocast(), fake_mode, python_dispatcher(), lowering:
        result = fn(*inputs)
    return lowering.steps, result, lowering.assertions


def can_lower(op: OpOverload, args: tuple, kwargs: dict) -> bool:
    try:
        lower(lambda *_: op(*args, **kwargs), tree_leaves((args, kwargs)))
    except Exception:  # decompositions refuse arguments in many ways; torch's own kernel then runs, or explains
        return False
    return True
