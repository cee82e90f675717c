"""The autocast step: the casts that torch's policy asked for become `prims.convert_element_type` lines."""

from collections.abc import Iterator
from typing import Any

from thunder.core.transform_common import Transform

from thunder_amp._ir import Op, Trace
from thunder_amp._state import AutocastState


class AutocastTransform(Transform):
    """Mixed precision for one function: `thunder.jit(fn, transforms=[thunder_amp.AutocastTransform()])`.

    The function then behaves as under `thunder_amp.jit`, and `thunder.jit` takes that function's options too.
    """

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        """Needs the captured trace, whose calls hide their casts. Leaves each at the top level, with its reason."""
        if not isinstance(computation_trace, Trace):
            raise TypeError("AutocastTransform works on traces from thunder.jit or thunder_amp.jit only.")
        ops = [op for call in computation_trace.ops for op in _lift_casts(call)]
        return (
            prologue_trace,
            computation_trace.derive(f"Autocast (at the call: {AutocastState.read()})", ops),
            epilogue_trace,
        )


def _lift_casts(call: Op) -> Iterator[Op]:
    casts = [op for op in call.subsymbols if op.reason is not None]
    arguments = set(call.reads)
    if not casts:
        yield call
    elif all(op.args[0].name in arguments for op in casts):
        yield from casts
        rest = [op for op in call.subsymbols if op.reason is None]
        yield call.renamed({op.args[0].name: op.output for op in casts}).from_bsym(subsymbols=rest)
    else:  # a composite such as einsum, whose casts fall between its own ops
        yield from call.subsymbols
