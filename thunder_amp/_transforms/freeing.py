"""How long tensors live: each is freed after its last use, unless it leaves the trace."""

from thunder.core import prims

from thunder_amp._ir import Handle, Number, Op, Trace
from thunder_amp._transforms.passes import Context


def _take(values: list[object]) -> list[object]:
    taken = values.copy()
    values.clear()
    return taken


def delete_after_last_use(trace: Trace, context: Context) -> Trace:
    """Needs a finished trace. Leaves a `del` after the last use of each value that it does not return."""
    ops, inputs = trace.ops, trace.args
    if context.takes_inputs:
        box = Handle("inputs")
        ops, inputs = [Op.call(_take, (box,), list(inputs), name="take_inputs"), *ops], (box,)
    needed = set(trace.end.reads) | {x.name for x in inputs}
    result: list[Op] = []
    for op in reversed(ops):
        dead = {x.name: x for x in (*op.inputs, *op.outputs) if x.name not in needed and not isinstance(x, Number)}
        if dead:
            result.append(Op.call(None, list(dead.values()), None, sym=prims.python_del, site=op.site))
            needed.update(dead)
        result.append(op)
    return trace.derive("Delete Last Used", reversed(result), inputs=inputs)
