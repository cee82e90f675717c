"""Takes back the trace of another Thunder transform that the user passed in `transforms=`."""

from collections.abc import Sequence
from typing import Any

from thunder.core import prims
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_amp._errors import ThunderOnlyError
from thunder_amp._ir import Trace, map_leaves


def _lines(ops: Sequence[BoundSymbol]) -> list[Any]:
    def name(x: Any) -> Any:
        return x.name if isinstance(x, Proxy) else x

    return [(op.sym.name, str(map_leaves(name, (op.args, op.kwargs)))) for op in ops if op.sym is not prims.comment]


def adopt(transform: object, before: Trace, after: TraceCtx) -> Trace:
    """`after` as a trace of ours. It may be a copy of `before`, but it may not compute anything else."""
    if _lines(after.bound_symbols) != _lines(before.bound_symbols):
        raise ThunderOnlyError(
            f"{type(transform).__name__} rewrites the trace before the backward is derived from it. thunder_amp cannot "
            "follow that, as it records torch's own backward while it traces. Rewrite the finished forward and "
            "backward in transform_trace_post_optimization."
        )
    provenance = after.get_provenance()
    return before.derive(provenance.pss if provenance else type(transform).__name__, before.ops)
