"""What a pass takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thunder_amp._buffers import Use
from thunder_amp._cache import Lifetime
from thunder_amp._ir import Op, Trace, Value, eliminate_dead_code, leaves, without_dead_code


class Pair(NamedTuple):
    """`forward` returns `(outputs, saved)`, and the arguments of `backward` begin with what was saved."""

    forward: Trace
    backward: Trace | None


@dataclass(frozen=True)
class Context:
    """What the passes of one compilation may ask."""

    weights: dict[str, str]  # the inputs whose casts may be cached: name in the trace -> path
    lifetime: Lifetime
    select: Callable[[Op], Any]  # the backend that would fuse an op, or None
    is_slow: Callable[[Op], bool]  # whether an op takes so long that extra kernels beside it cost nothing
    compile: Callable[[Trace, "Context"], Callable[..., Any]]  # finishes a trace that an op runs, as a loop's body
    uses: Mapping[str, Use] = field(default_factory=dict)  # of the values that outlive the step's own work
    untouched: frozenset[str] = frozenset()  # inputs that are known to overlap none that is written
    takes_inputs: bool = False  # the trace gets one list of its inputs and empties it, so that it can free them


# Each returns what it was given if it has nothing to change.
PairPass = Callable[[Pair, Context], Pair]
TracePass = Callable[[Trace, Context], Trace]


def _nothing_is_slow(op: Op) -> bool:
    return False


@dataclass(frozen=True)
class BackendPasses:
    """What a backend adds to the pipeline, by where it goes."""

    before_cache: Sequence[PairPass] = ()
    after_cache: Sequence[PairPass] = ()
    after_fusion: Sequence[TracePass] = ()
    is_slow: Callable[[Op], bool] = _nothing_is_slow


def aligned(pair: Pair) -> Pair:
    """The backward calling each saved value what the forward calls it. Some passes rename in the forward alone."""
    forward, backward = pair
    saved = forward.results[1]
    if backward is None or all(old.name == new.name for old, new in zip(backward.args, saved, strict=False)):
        return pair
    renames = {old.name: new for old, new in zip(backward.args, saved, strict=False)}
    results = tuple(None if x is None else renames.get(x.name, x) for x in backward.results)
    ops = [op.renamed(renames) for op in backward.ops]
    inputs = [*saved, *backward.args[len(saved) :]]
    return Pair(forward, backward.derive("Renaming of the saved values", ops, results, inputs))


def rejoined(made_by: str, pair: Pair, forward_ops: Sequence[Op], backward_ops: Sequence[Op]) -> Pair:
    """An aligned pair with new ops. The backward may read any value of the forward, and just those are saved."""
    outputs, saved = pair.forward.results
    forward, backward = pair.forward.derive(made_by, forward_ops), pair.backward
    if backward is not None:
        own_inputs = backward.args[len(saved) :]
        readable = [*forward.values.values(), *own_inputs]
        ops = eliminate_dead_code(backward.derive(made_by, backward_ops, inputs=readable))
        made = {name for op in ops for name in op.writes}
        read = [name for op in ops for name in op.reads] + [x.name for x in backward.results if x is not None]
        read += [x.name for x in saved if not isinstance(x, Value)]
        read += [symbol for op in ops for x in op.tensors for number in x.meta.numbers for symbol in number.symbols]
        saved = tuple(
            forward.values[name] for name in dict.fromkeys(read) if name in forward.values and name not in made
        )
        backward = backward.derive(made_by, ops, inputs=[*saved, *own_inputs])
    forward = without_dead_code(forward.derive(made_by, forward_ops, (outputs, saved)))
    return Pair(_if_changed(forward, pair.forward), backward and _if_changed(backward, pair.backward))


def _if_changed(new: Trace, old: Trace | None) -> Trace:
    """`last_traces` lists a pass only where it has done something."""

    def content(trace: Trace) -> tuple[Any, ...]:
        return trace.ops, [x.name for x in trace.args], [getattr(x, "name", x) for x in leaves(trace.results)]

    return old if old is not None and content(old) == content(new) else new


def on_each(trace_pass: TracePass) -> PairPass:
    """A pass for the forward and the backward alike."""

    def both(pair: Pair, context: Context) -> Pair:
        return Pair(trace_pass(pair.forward, context), pair.backward and trace_pass(pair.backward, context))

    both.__name__ = trace_pass.__name__
    return both
