"""How long tensors live: each is freed after its last use, unless it leaves the trace."""

from thunder.core import prims

from thunder_amp._buffers import Use
from thunder_amp._ir import Handle, Number, Op, Storages, Trace
from thunder_amp._transforms.passes import Pair


def uses_of(pair: Pair, weights: dict[str, str]) -> dict[str, Use]:
    """The new tensors that the caller gets, by name."""
    forward, backward = pair
    storages = Storages(forward)
    uses = {storages.base(x.name): Use.RESULT for x in forward.results[0]}
    if backward is not None:
        storages = Storages(backward)
        count = len(backward.ops)
        born = {name: index for index, op in enumerate(backward.ops) for name in op.writes}
        for index, op in enumerate(backward.ops):
            # What outlasts most of the backward, as a tied weight's first gradient does, lies best beside gradients.
            lasting = [base for base in map(storages.base, op.reads) if index - born.get(base, index) > count / 2]
            uses |= {base: Use.GRADIENT for base in lasting if base not in forward.values}
        for source, gradient in zip(forward.args, backward.results, strict=False):
            if gradient is not None:
                uses[storages.base(gradient.name)] = Use.GRADIENT if source.name in weights else Use.RESULT
    return uses


def _take(values: list[object]) -> list[object]:
    taken = values.copy()
    values.clear()
    return taken


def delete_after_last_use(trace: Trace, *, take_inputs: bool = False) -> Trace:
    """Needs a finished trace. With `take_inputs` it takes one list and empties it, so that the inputs are freed too."""
    ops, inputs = trace.ops, trace.args
    if take_inputs:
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
