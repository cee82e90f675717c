"""Checks the invariants of a trace. conftest.py has every pass of every compilation go through it."""

from thunder.core import prims

from thunder_amp._ir import Number, Op, Storages, Value, leaves
from thunder_amp._transforms.passes import Pair


class BrokenTrace(AssertionError):
    pass


def require(condition, op, problem):
    if not condition:
        raise BrokenTrace(f"{problem}: {op.python(indent=0)[0]}")


def verify(trace):
    """Each name is defined once and before its uses, and stands for one dtype, shape and layout."""
    defined = {x.name: x for x in leaves(trace.args)}
    for op in trace.bound_symbols:
        for name in op.reads:
            require(name in defined, op, f"{name} is read before it is defined, or after it is deleted")
        for x in op.inputs:
            if isinstance(x, Value):
                require(_described(x) == _described(defined[x.name]), op, f"{x.name} was defined as something else")
        if op.sym is prims.python_del:
            for x in op.args:
                del defined[x.name]
        for x in op.outputs:
            require(x.name not in defined or isinstance(x, Number), op, f"{x.name} is defined twice")
            defined[x.name] = x
        _verify_effects(op)


def _described(value):
    meta = value.meta
    strides = [_example(stride) for stride, size in zip(meta.strides, meta.example_shape, strict=False) if size != 1]
    return meta.dtype, meta.device, meta.example_shape, strides if meta.numel else []


def _example(size):
    return size.example if isinstance(size, Number) else size


def _verify_effects(op: Op):
    require(set(op.mutates) <= set(op.reads), op, "it writes into what it does not take")
    require(set(op.views) <= set(op.writes), op, "a view is none of its results")
    require(set(op.views.values()) <= set(op.reads), op, "a view lies in none of its arguments")
    if op.is_cast:
        require(op.args[0].meta.example_shape == op.output.meta.example_shape, op, "a cast changes the shape")


def _writes(trace):
    """What its ops do besides giving results, in order."""
    ops = (part for op in trace.ops for part in (op.subsymbols if op.sym.is_fusion else [op]))
    return [op.mutates for op in ops if op.mutates and "out" not in op.kwargs]


def _writes_to_inputs(forward):
    """Those that the caller can see, which no pass may drop or move."""
    ops = [op for call in forward.ops for op in (call.subsymbols if call.target is None else [call])]
    storages = Storages(forward.derive("", ops))
    return [(op.site, len(op.mutates)) for op in ops if Storages.INPUTS in storages.groups(op.mutates)]


def _verify_pair(given, result):
    forward, backward = result
    require(_writes_to_inputs(forward) == _writes_to_inputs(given.forward), forward.end, "the writes have changed")
    if backward is not None:
        for saved, taken in zip(forward.results[1], backward.args, strict=False):
            is_alike = not isinstance(saved, Value) or _described(saved)[:3] == _described(taken)[:3]
            require(is_alike, forward.end, f"{saved.name} is saved, and taken as something else")


def checked(step):
    """A pass that also verifies what it gives."""

    def run(given, context):
        result = step(given, context)
        if result is given:
            return result
        try:
            for trace in filter(None, result) if isinstance(result, Pair) else [result]:
                verify(trace)
            if isinstance(result, Pair):
                _verify_pair(given, result)
            else:
                require(_writes(result) == _writes(given), result.end, "the writes have changed or moved")
        except BrokenTrace as error:
            raise BrokenTrace(f"after {step.__name__}, {error}") from None
        return result

    run.__name__ = step.__name__
    return run
