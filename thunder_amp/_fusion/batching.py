"""Casts that have no kernel to join share a launch: above all, the weights' gradients on their way to float32."""

from collections.abc import Sequence

import torch

from thunder_amp._cache import cast_together
from thunder_amp._ir import Op, Storages, Trace
from thunder_amp._transforms import Context

# A bucket's sources all live until its launch, so this is the most that batching adds to the memory in use.
BUCKET_BYTES = 32 << 20


def batched_cast(dtype: torch.dtype, *sources: torch.Tensor) -> Sequence[torch.Tensor]:
    return cast_together([(source, dtype) for source in sources])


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
        if (
            source.device.type != "cuda"
            or not source.dense
            or source.to(result.dtype) != result
            or context.select(op) is None
        ):
            continue
        key = source.device, source.dtype, result.dtype
        if key not in filling or sum(cast.args[0].meta.nbytes for cast in (*filling[key], op)) > BUCKET_BYTES:
            filling[key] = []
            buckets.append(filling[key])
        filling[key].append(op)

    buckets = [bucket for bucket in buckets if len(bucket) > 1]
    if not buckets:
        return trace
    batches = {bucket[-1]: _batch(bucket) for bucket in buckets}
    waiting = {op for bucket in buckets for op in bucket[:-1]}
    return trace.derive("Batching of casts", [batches.get(op, op) for op in trace.ops if op not in waiting])


def _batch(casts: list[Op]) -> Op:
    args = [casts[0].output.meta.dtype, *(op.args[0] for op in casts)]
    return Op.call(batched_cast, args, [op.output for op in casts], subsymbols=casts)
