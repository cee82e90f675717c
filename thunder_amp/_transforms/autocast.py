"""The autocast step. It reads each call's autocast state, and emits the casts that torch's policy wants."""

from collections.abc import Iterator
from typing import Any

import torch
from thunder.core.transform_common import Transform

from thunder_amp._ir import CastReason, Op, Rule, Trace
from thunder_amp._spellings import dtype_name
from thunder_amp._transforms.passes import Context, Pair


class AutocastTransform(Transform):
    """Mixed precision for one function: `thunder.jit(fn, transforms=[thunder_amp.AutocastTransform()])`.

    The function then behaves as under `thunder_amp.jit`, and `thunder.jit` takes that function's options too.
    """

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        if not isinstance(computation_trace, Trace):
            raise TypeError("AutocastTransform works on traces from thunder.jit or thunder_amp.jit only.")
        return prologue_trace, emit_casts(computation_trace), epilogue_trace


def emit_backward_casts(pair: Pair, context: Context) -> Pair:
    """The same for a backward that runs under autocast, as that of a checkpoint or of a custom Function may."""
    forward, backward = pair
    if backward is None or not any(op.is_wanted_cast for call in backward.ops for op in call.subsymbols):
        return pair
    return Pair(forward, emit_casts(backward))


def emit_casts(captured: Trace) -> Trace:
    """Needs a captured trace. Leaves a `prims.convert_element_type` for each cast that a call wants."""
    states = dict.fromkeys(str(call.site.autocast) for call in captured.ops if call.site.autocast)
    ops = [op for call in captured.ops for op in _with_casts(call)]
    return captured.derive(f"Autocast ({' | '.join(states) or 'off'})", ops)


def _with_casts(call: Op) -> Iterator[Op]:
    casts = {op: _cast(op) for op in call.subsymbols if op.is_wanted_cast}
    if not casts:
        yield call
    elif all(op.args[0].name in call.reads for op in casts):
        yield from casts.values()
        rest = [op for op in call.subsymbols if op not in casts]
        yield call.renamed({op.args[0].name: op.output for op in casts}).from_bsym(subsymbols=rest)
    else:  # a composite such as einsum, whose casts fall between its own ops
        yield from (casts.get(op, op) for op in call.subsymbols)


def _cast(wanted: Op) -> Op:
    (source,), site, dtype = wanted.args, wanted.site, wanted.output.meta.dtype
    device_type = source.meta.device.type
    if site.autocast is None or (region_dtype := site.autocast.dtype_on(device_type)) is None:
        return Op.cast(source, wanted.output, site=site)  # not autocast's: the call matches it to its other tensors
    is_overridden = site.rule is Rule.OVERRIDE
    who = f"the override {site.override!r}" if is_overridden else f"{device_type} autocast"
    # As in torch, only the casts down from float32 are worth keeping.
    lowers = source.meta.dtype is torch.float32 and (dtype.itemsize <= 2 if is_overridden else dtype is region_dtype)
    reason = CastReason(
        f"{who} runs {site.call} in {dtype_name(dtype)}",
        cache_enabled=site.autocast.cache_enabled,
        may_be_cached=lowers and site.autocast.cache_enabled,
    )
    return Op.cast(source, wanted.output, site=site, reason=reason)
