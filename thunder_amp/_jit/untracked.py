"""Runs a forward that has no backward past autograd's layers of the dispatcher, where nobody can tell.

Even with grad mode off, those note the base of each view and count each write. Most views die within the trace.
"""

from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._fusion import Views
from thunder_amp._ir import Op, Storages, Trace
from thunder_amp._torch.dispatch import DispatchKey, OpOverload, is_key_included, no_tracking
from thunder_amp._torch.tensors import count_writes
from thunder_amp._transforms import is_cached

# A short trace saves less than the switch costs.
_LEAST_OPS = 8

_is_inference = torch.Tensor.is_inference


def _runs_only_kernels(op: Op) -> bool:
    if isinstance(op.target, OpOverload):
        return op.target.namespace == "aten" and torch.Tag.inplace_view not in op.target.tags
    return op.sym.is_fusion or isinstance(op.target, Views) or is_cached(op)


def _is_counted_once(write: Op) -> bool:
    """Whether it is a plain op in place. Torch leaves some other writes uncounted, such as a batch norm's."""
    name = write.target.overloadpacket.__name__  # type: ignore[union-attr]
    return name.endswith("_") and not name.startswith("_") and len(write.mutates) == 1


def _written_inputs(trace: Trace) -> list[int] | None:
    """The position of the input for each write into one. None if something needs the tracking itself."""
    ops, storages = [op for op in trace.ops if op.target is not None], Storages(trace)
    if len(ops) < _LEAST_OPS or not all(map(_runs_only_kernels, ops)):
        return None
    groups = [storages.group(x.name) for x in trace.results[0]]
    if Storages.INPUTS in groups or len(set(groups)) < len(groups):  # they must share a version counter
        return None
    positions = {x.name: position for position, x in enumerate(trace.args)}
    written: list[int] = []
    for op in ops:
        if written and is_cached(op):  # the cache must see the count of that write
            return None
        if inputs := [positions[base] for base in map(storages.base, op.mutates) if base in positions]:
            if not _is_counted_once(op):
                return None
            written += inputs
    return written


def untracked(trace: Trace, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, which runs the finished `trace`. Writes into its inputs are counted afterwards."""
    if (positions := _written_inputs(trace)) is None:
        return forward

    def run(*inputs: Any) -> Any:
        written = [inputs[position] for position in positions]
        # Tracking is what refuses a write into an inference tensor, and what takes composite ops apart for a mode.
        if is_key_included(DispatchKey.Python) or any(map(_is_inference, written)):
            return forward(*inputs)
        try:
            with no_tracking():
                return forward(*inputs)
        finally:  # after an error too, since a count too many is safer than one too few
            count_writes(written)

    return run
