"""On CUDA, the work between products runs on matrices too, which spares the host the reshapes round each product.

A region is flattened whole or not at all, since a reshape in its middle may make nvFuser split the kernel.
"""

from collections.abc import Mapping
from typing import Any

import torch

from thunder_amp._fusion.partition import Group, partition
from thunder_amp._ir import Builder, Names, Op, Storages, Trace, Value, map_leaves, replaced, without_dead_code
from thunder_amp._torch.overloads import is_pointwise
from thunder_amp._transforms import Context, Pair, shorten_views

aten = torch.ops.aten

_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)

RowCounts = Mapping[tuple[Any, ...], Any]  # by the sizes of all dimensions but the last


def flatten_rows(pair: Pair, context: Context) -> Pair:
    """Needs a simplified forward. Leaves one with fewer reshapes, unless a backward needs its values as they are."""
    trace = pair.forward
    if pair.backward is not None or not (counts := _row_counts(trace)):
        return pair
    storages = Storages(trace)
    must_stay = storages.groups(trace.end.reads) | storages.mutated
    order = {op: index for index, op in enumerate(trace.ops)}
    replacements: dict[Op, list[Op]] = {}
    for group in partition(trace, context.select):
        if isinstance(group, Group) and must_stay.isdisjoint(group.made) and _can_be_flat(group, counts, storages):
            matrices: dict[str, Value] = {}  # one for each tensor, or the kernel would read that twice
            for op in sorted(_stacked_work(group), key=order.__getitem__):
                replacements[op] = _on_matrices(op, counts, matrices, trace.namer)
    flat = without_dead_code(trace.derive("Flattening of rows", shorten_views(replaced(trace, replacements))))
    return Pair(flat, None) if len(_reshapes(flat)) < len(_reshapes(trace)) else pair


def _is_stacked(x: object) -> bool:
    """Whether it is a tensor whose rows lie along several dimensions."""
    return isinstance(x, Value) and len(x.meta.shape) > 2


def _reshapes(trace: Trace) -> list[Op]:
    return [op for op in trace.ops if op.target is aten.reshape.default]


def _row_counts(trace: Trace) -> RowCounts:
    """As the trace's own reshapes spell them, so that a varying count is known again."""
    counts = {}
    for op in _reshapes(trace):
        matrix, stack = sorted((op.args[0].meta.shape, op.output.meta.shape), key=len)
        if op.output.meta.device.type == "cuda" and len(stack) > len(matrix) == 2 and stack[-1] == matrix[1]:
            counts[stack[:-1]] = matrix[0]
    return counts


def _stacked_work(group: Group) -> list[Op]:
    return [op for op in group.ops if not op.is_view and any(map(_is_stacked, op.tensors))]


def _can_be_flat(group: Group, counts: RowCounts, storages: Storages) -> bool:
    work, made = _stacked_work(group), set(group.made)
    if group.device.type != "cuda" or any(op.is_view and storages.base(op.reads[0]) in made for op in group.ops):
        return False
    metas = [x.meta for op in work for x in op.tensors if len(x.meta.shape) > 1]
    stacks = {meta.shape[:-1] for meta in metas}
    is_one_stack = len(stacks) == 1 and stacks <= counts.keys() and all(meta.contiguous for meta in metas)
    return is_one_stack and all(_arguments_for_rows(op) is not None for op in work)


def _arguments_for_rows(op: Op) -> tuple[Any, ...] | None:
    """Its arguments, spelled for any number of dimensions. None unless it takes each row by itself."""
    if op.target is aten.native_layer_norm.default:
        return op.args if len(op.args[1]) == 1 else None
    if op.target in _SOFTMAXES:
        source, dim, widens = op.args
        return (source, -1, widens) if dim in (-1, len(source.meta.shape) - 1) else None
    if op.target in _REDUCTIONS:
        source, *rest = op.args
        return (source, [-1], True) if rest in ([[-1], True], [[len(source.meta.shape) - 1], True]) else None
    is_elementwise = is_pointwise(op.target) or op.target is aten._to_copy.default
    return op.args if is_elementwise and "memory_format" not in op.kwargs else None


def _on_matrices(op: Op, counts: RowCounts, matrices: dict[str, Value], names: Names) -> list[Op]:
    """The op between reshapes, which cancel against those of its neighbours."""
    build = Builder(names, op.site, op.tensors[0].meta.device)

    def flat_shape(x: Value) -> list[Any]:
        return [counts[x.meta.shape[:-1]], x.meta.shape[-1]]

    for x in filter(_is_stacked, op.inputs):
        if x.name not in matrices:
            matrices[x.name] = build.reshape(x, flat_shape(x))
    matrices.update({x.name: build.value(flat_shape(x), x.meta.dtype) for x in op.outputs})
    output = map_leaves(lambda x: matrices[x.name] if isinstance(x, Value) else x, op.output)
    build.ops.append(op.from_bsym(args=_arguments_for_rows(op), output=output).renamed(matrices))
    for x in op.outputs:
        build.view(aten.reshape.default, (matrices[x.name], list(x.meta.shape)), x)
    return build.ops
