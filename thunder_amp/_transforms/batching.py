"""Casts that have no kernel to join share a launch: above all, the weights' gradients on their way to float32."""

from thunder_amp._cache import Caster
from thunder_amp._ir import Op, Storages, Trace
from thunder_amp._transforms.passes import Context

# A bucket's sources all live until its launch, so this is the most that batching adds to the memory in use.
BUCKET_BYTES = 32 << 20


def batch_casts(trace: Trace, context: Context) -> Trace:
    """Needs a fused trace. Leaves one in which lone CUDA casts whose results are only returned run in buckets."""
    storages = Storages(trace)
    read = {name for op in trace.ops for name in op.reads}
    buckets: list[list[Op]] = []
    filling: dict[object, list[Op]] = {}
    for op in trace.ops:
        if not op.is_cast or op.output.name in read or storages.group(op.args[0].name) in storages.mutated:
            continue
        source, result = op.args[0].meta, op.output.meta
        keeps_layout = source.dense and source.to(result.dtype) == result
        if source.device.type != "cuda" or not keeps_layout or context.select(op) is None:
            continue
        key = source.device, source.dtype, result.dtype
        if key not in filling or sum(cast.args[0].meta.nbytes for cast in (*filling[key], op)) > BUCKET_BYTES:
            filling[key] = []
            buckets.append(filling[key])
        filling[key].append(op)

    buckets = [bucket for bucket in buckets if len(bucket) > 1]
    if not buckets:
        return trace
    batches = {bucket[-1]: _batch(bucket, trace.namer.numbered("batched_cast")) for bucket in buckets}
    waiting = {op for bucket in buckets for op in bucket[:-1]}
    return trace.derive("Batching of casts", [batches.get(op, op) for op in trace.ops if op not in waiting])


def _batch(casts: list[Op], name: str) -> Op:
    caster = Caster([op.output.meta.dtype for op in casts])
    return Op.call(caster, [op.args[0] for op in casts], [op.output for op in casts], name=name, subsymbols=casts)
