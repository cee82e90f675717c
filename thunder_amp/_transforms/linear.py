"""On CUDA, no view round a product needs a call of its own: the weight cache keeps it, or `linear` makes it in C++.

The kernel is the same. The CPU keeps its products, since it chooses kernels for them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from thunder_amp._ir import Builder, Flow, Op, Storages, Trace, Value, replaced, without_dead_code
from thunder_amp._transforms.matmul import is_linear
from thunder_amp._transforms.passes import Context, Pair
from thunder_amp._transforms.weights import is_cached

aten = torch.ops.aten


class _Product(NamedTuple):
    op: Op
    transpose: Op  # makes the second matrix, for this product alone
    reshapes: tuple[Op, Op] | None  # before it and after it, if `linear` can make both


def transpose_in_cache(pair: Pair, context: Context) -> Pair:
    """Needs the look-ups. Without a backward, each takes over the `t` of a copy that only one product reads."""
    if pair.backward is not None:
        return pair
    trace, flow = pair.forward, Flow(pair.forward)
    transposes = [product.transpose for product in _products(trace, context) if product.reshapes is None]
    of_copy = {op.args[0].name: op for op in transposes if flow.only_reader(op.args[0]) is op}
    replacements: dict[Op, list[Op]] = {}
    for lookup in filter(is_cached, trace.ops):
        if not (moved := [of_copy[x.name] for x in lookup.output if x.name in of_copy]):
            continue
        asked = zip(lookup.target.requests, lookup.output, strict=True)  # type: ignore[union-attr]
        requests = [replace(request, transposed=x.name in of_copy) for request, x in asked]
        copies = [of_copy[x.name].output if x.name in of_copy else x for x in lookup.output]
        target = lookup.target.asking(requests)  # type: ignore[union-attr]
        replacements[lookup] = [lookup.from_bsym(target=target, output=copies, subsymbols=[*lookup.subsymbols, *moved])]
        replacements |= {op: [] for op in moved}
    if not replacements:
        return pair
    return Pair(trace.derive("Transposes from the weight cache", replaced(trace, replacements)), None)


def fold_views_into_products(trace: Trace, context: Context) -> Trace:
    """Needs a simplified trace. Leaves no `t` that serves only as the second matrix of one CUDA product."""
    replacements: dict[Op, list[Op]] = {}
    for op, transpose, reshapes in _products(trace, context):
        *bias, left, _ = op.args
        build, result = Builder(trace.namer, op.site, op.output.meta.device), op.output
        if reshapes is not None:
            before, after = reshapes
            result = after.output
            left = build.reshape(before.args[0], [*result.meta.shape[:-1], left.meta.shape[1]])
            replacements[after] = []
        build.call(aten.linear.default, (left, transpose.args[0], *bias), result)
        replacements[op] = build.ops
    if not replacements:
        return trace
    return without_dead_code(trace.derive("Folding of views into products", replaced(trace, replacements)))


def _products(trace: Trace, context: Context) -> Iterator[_Product]:
    """Those with a transposed matrix that torch's CUDA kernels run."""
    flow, storages = Flow(trace), Storages(trace)

    def made_only_for(op: Op, operand: Value, view: object) -> Op | None:
        maker = flow.maker(operand)
        return maker if maker and maker.target is view and flow.only_reader(operand) is op else None

    def reshapes_round(op: Op) -> tuple[Op, Op] | None:
        *bias, left, _ = op.args
        before, after = made_only_for(op, left, aten.reshape.default), flow.only_reader(op.output)
        if before is None or after is None or not _splits_rows(after) or not all(x.meta.numel for x in op.tensors):
            return None
        is_unchanged = storages.group(before.args[0].name) not in storages.mutated
        # With more than two dimensions, `linear` adds the bias in the product's kernel only if all is contiguous.
        return (before, after) if is_unchanged and all(x.meta.contiguous for x in (left, after.output, *bias)) else None

    for op in trace.ops:
        if not is_linear(op) or op.output.meta.device.type != "cuda" or not all(x.meta.strided for x in op.tensors):
            continue
        if context.select(op) is None and (transpose := made_only_for(op, op.args[-1], aten.t.default)) is not None:
            yield _Product(op, transpose, reshapes_round(op))


def _splits_rows(op: Op) -> bool:
    if op.target is not aten.reshape.default:
        return False
    shape = op.output.meta.shape
    return len(shape) > 2 and shape[-1] == op.args[0].meta.shape[-1]
