"""The fusion pass: each group of the partition that is worth a kernel becomes one line of the trace."""

from collections import Counter
from typing import Any

from thunder.core.symbol import Symbol

from thunder_amp._fusion.body import Body
from thunder_amp._fusion.fusible import PRODUCTS
from thunder_amp._fusion.partition import Group, partition
from thunder_amp._fusion.region import Region
from thunder_amp._fusion.registry import thunder_executor
from thunder_amp._ir import Number, Op, Site, Trace, Value, without_dead_code
from thunder_amp._transforms import Context


def _worth_a_kernel(group: Group) -> bool:
    """Torch's own kernel for a single op is as good as a generated one, and needs no compiling."""
    work = [op for op in group.ops if not op.is_view]
    return len(work) > 1 or work[0].reason is not None or work[0].target in PRODUCTS


def _region(group: Group, needed: set[str], name: str, examples: dict[str, Any]) -> Op:
    made = {name for op in group.ops for name in op.writes}
    tensors = {x.name: x for op in group.ops for x in op.inputs if isinstance(x, Value) and x.name not in made}
    outputs = [x for op in group.ops if not op.is_view for x in op.outputs if x.name in needed]
    numbers = [x for op in group.ops for x in op.inputs if isinstance(x, Number)]
    numbers += [number for op in group.ops for x in op.tensors for number in x.meta.numbers]
    symbols = sorted({symbol for number in numbers for symbol in number.symbols})
    body = Body(group.ops, list(tensors.values()), symbols, outputs)
    region = Region(name, group.backend, body, {symbol: examples.get(symbol) for symbol in symbols})
    symbol = Symbol(name, id=name, is_fusion=True, executor=thunder_executor(group.backend.name))
    args = [*tensors.values(), *(Number(symbol, (symbol,)) for symbol in symbols)]
    return Op.call(
        region,
        args,
        outputs,
        sym=symbol,
        subsymbols=group.ops,
        site=Site(module=group.ops[-1].site.module),
        _call_ctx={name: region},
    )


def fuse(trace: Trace, context: Context) -> Trace:
    """Needs a simplified trace. Leaves one whose regions hold their ops as subsymbols."""
    steps: list[Op | Group] = []
    unfused: set[Op] = set()
    for step in partition(trace, context.select):
        if isinstance(step, Group) and _worth_a_kernel(step):
            steps.append(step)
        else:
            ops = [op for op in (step.ops if isinstance(step, Group) else [step]) if op not in unfused]
            steps += ops
            unfused.update(ops)
    if not any(isinstance(step, Group) for step in steps):
        return trace

    needed = set(trace.end.reads)
    for step in steps:
        ops = step.ops if isinstance(step, Group) else [step]
        needed |= {name for op in ops for name in op.reads} - {name for op in ops for name in op.writes}
    examples = {x.name: x.example for x in trace.args if isinstance(x, Number)}
    counts: Counter[str] = Counter()
    ops = []
    for step in steps:
        if isinstance(step, Group):
            prefix = step.backend.prefix
            step = _region(step, needed, f"{prefix}{counts[prefix]}", examples)
            counts[prefix] += 1
        ops.append(step)
    return without_dead_code(trace.derive(f"Fusion ({', '.join(counts)})", ops))
