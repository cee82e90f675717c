"""Runs a trace past autograd's layers of the dispatcher, where nobody can tell.

Even with grad mode off, those note the base of each view and count each write. Most views die within the trace.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from thunder_amp._cache import CachedCasts, Caster
from thunder_amp._fusion import Views
from thunder_amp._ir import Named, Op, Storages, Trace
from thunder_amp._torch.dispatch import DispatchKey, OpOverload, is_key_included, no_tracking
from thunder_amp._torch.tensors import count_writes, counted_with
from thunder_amp._transforms import is_cached, is_loss_step

# A short trace saves less than the switch costs.
_LEAST_OPS = 8

# Their results have version counters of their own.
_COUNTED_APART = (torch.ops.aten.unsafe_split.Tensor, torch.ops.aten.unsafe_split_with_sizes.default)
_ORDINARY_TYPES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, NoneType})

_is_inference = Tensor.is_inference


def _runs_only_kernels(op: Op) -> bool:
    if isinstance(op.target, OpOverload):
        return op.target.namespace == "aten" and torch.Tag.inplace_view not in op.target.tags
    return op.sym.is_fusion or isinstance(op.target, (Views, CachedCasts, Caster)) or is_loss_step(op)


def _is_counted_once(write: Op) -> bool:
    """Whether it is a plain op in place. Torch leaves some other writes uncounted, such as a batch norm's."""
    name = write.target.overloadpacket.__name__  # type: ignore[union-attr]
    return name.endswith("_") and not name.startswith("_") and len(write.mutates) == 1


def _written_inputs(trace: Trace, results: Sequence[Named | None]) -> list[int] | None:
    """The position of the input for each write into one. None if something needs the tracking itself."""
    ops, storages = [op for op in trace.ops if op.target is not None], Storages(trace)
    if len(ops) < _LEAST_OPS or not all(map(_runs_only_kernels, ops)):
        return None
    positions = {x.name: position for position, x in enumerate(trace.args)}
    groups = list(map(storages.group, {x.name for x in results if x is not None} - positions.keys()))
    if Storages.INPUTS in groups or len(set(groups)) < len(groups):  # they must know their bases
        return None
    written: list[int] = []
    for op in ops:
        if written and is_cached(op):  # the cache must see the count of that write
            return None
        if inputs := [positions[base] for base in map(storages.base, op.mutates) if base in positions]:
            if not _is_counted_once(op):
                return None
            written += inputs
    return written


def _saved_aliases(forward: Trace) -> list[tuple[int, int]]:
    """The saved values that lie in a tensor of the caller's, each with its place among the inputs and the outputs."""
    outputs, saved = forward.results
    storages = Storages(forward.derive("", [op for op in forward.ops if op.target not in _COUNTED_APART]))
    callers = [x.name for x in (*forward.args, *outputs)]
    places, as_they_are = {storages.base(name): place for place, name in enumerate(callers)}, set(callers)
    bases = {index: storages.base(x.name) for index, x in enumerate(saved) if x.name not in as_they_are}
    return [(index, places[base]) for index, base in bases.items() if base in places]


def untracked_forward(trace: Trace, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, which runs the finished `trace`. What autograd must know of it is made up for afterwards."""
    if (positions := _written_inputs(trace, trace.results[0])) is None:
        return forward
    aliases = _saved_aliases(trace)

    def run(*inputs: Any) -> Any:
        written = [inputs[position] for position in positions]
        # Tracking is what refuses a write into an inference tensor, and what takes composite ops apart for a mode.
        if is_key_included(DispatchKey.Python) or any(map(_is_inference, written)):
            return forward(*inputs)
        try:
            with no_tracking():
                outputs, saved = forward(*inputs)
        finally:  # after an error too, since a count too many is safer than one too few
            if written:
                count_writes(written)
        if aliases:  # so that the backward notices if the caller writes into one
            callers, saved = (*inputs, *outputs), list(saved)
            for index, place in aliases:
                saved[index] = counted_with(callers[place], saved[index])
        return outputs, saved

    return run


def untracked_backward(trace: Trace, backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`backward`, which runs the finished `trace` of a piece. Its first line takes the inputs out of their list."""
    take, *ops = trace.ops
    if _written_inputs(trace.derive("", ops, inputs=take.outputs), trace.results) != []:
        return backward

    def run(inputs: list[Any]) -> Any:
        # No guard has seen the gradients, or what a hook has made of the saved tensors.
        if is_key_included(DispatchKey.Python) or not _ORDINARY_TYPES.issuperset(map(type, inputs)):
            return backward(inputs)
        with no_tracking():
            return backward(inputs)

    return run
