"""On CUDA, a product with a transposed matrix becomes `linear` again, which makes the views round it in C++.

The kernel is the same. The CPU keeps its products, since it chooses kernels for them.
"""

import torch

from thunder_amp._ir import Builder, Flow, Op, Storages, Trace, Value, replaced, without_dead_code
from thunder_amp._transforms.matmul import is_linear
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten


def fold_views_into_products(trace: Trace, context: Context) -> Trace:
    """Needs a simplified trace. Leaves no `t` that serves only as the second matrix of one CUDA product."""
    flow, storages = Flow(trace), Storages(trace)
    replacements: dict[Op, list[Op]] = {}

    def made_only_for(op: Op, operand: Value, view: object) -> Value | None:
        """What `operand` is that view of."""
        maker = flow.maker(operand)
        return maker.args[0] if maker and maker.target is view and flow.only_reader(operand) is op else None

    for op in trace.ops:
        if not is_linear(op) or op.output.meta.device.type != "cuda" or not all(x.meta.strided for x in op.tensors):
            continue
        *bias, left, right = op.args
        if context.select(op) is not None or (weight := made_only_for(op, right, aten.t.default)) is None:
            continue
        build, result = Builder(trace.namer, op.site, op.output.meta.device), op.output
        source, after = made_only_for(op, left, aten.reshape.default), flow.only_reader(result)
        # With more than two dimensions, `linear` adds the bias in the product's kernel only if all is contiguous.
        if source is not None and after is not None and _splits_rows(after) and all(x.meta.numel for x in op.tensors):
            is_unchanged = storages.group(source.name) not in storages.mutated
            if is_unchanged and all(x.meta.contiguous for x in (left, after.output, *bias)):
                left, result = build.reshape(source, [*after.output.meta.shape[:-1], left.meta.shape[1]]), after.output
                replacements[after] = []
        build.call(aten.linear.default, (left, weight, *bias), result)
        replacements[op] = build.ops
    if not replacements:
        return trace
    return without_dead_code(trace.derive("Folding of views into products", replaced(trace, replacements)))


def _splits_rows(op: Op) -> bool:
    if op.target is not aten.reshape.default:
        return False
    shape = op.output.meta.shape
    return len(shape) > 2 and shape[-1] == op.args[0].meta.shape[-1]
