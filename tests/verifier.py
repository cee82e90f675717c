"""Checks the invariants of a trace. conftest.py has every pass of every compilation go through it."""

import torch
from thunder.core import prims
from torch._subclasses import FakeTensorMode

from thunder_amp._capture.tensors.corrections import corrected
from thunder_amp._cpu.batch_norm import batch_statistics
from thunder_amp._ir import Handle, Number, Op, Storages, TensorMeta, Value, leaves, map_leaves
from thunder_amp._state import plain_tensors
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._transforms.passes import Pair


class BrokenTrace(BaseException):
    """An Exception would only make the function run eagerly, which some tests allow."""


def require(condition, op, problem):
    if not condition:
        raise BrokenTrace(f"{problem}: {op.python(indent=0)[0]}")


def _is_torch_call(line):
    return line.target is None and bool(line.subsymbols)


def _lines(trace):
    """With each torch call that is still whole replaced by its ops."""
    return [op for line in trace.bound_symbols for op in (line.subsymbols if _is_torch_call(line) else [line])]


def verify(trace):
    """Each name is defined once and before its uses, and stands for one dtype, shape and layout."""
    defined = {x.name: x for x in leaves(trace.args)}
    for op in _lines(trace):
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


def _ops(trace):
    return [part for op in _lines(trace) for part in (op.subsymbols if op.sym.is_fusion else [op])]


def _signature(op):
    return op.target, map_leaves(lambda x: x.meta if isinstance(x, Value) else x, (op.args, op.kwargs, op.output))


def _can_be_run_on_fakes(op):
    numbers = [x for x in op.inputs if isinstance(x, Number)] + [x for y in op.tensors for x in y.meta.numbers]
    has_examples = all(x.example is not None for x in numbers) and not any(isinstance(x, Handle) for x in op.inputs)
    is_atens = isinstance(op.target, OpOverload) and op.target.namespace == "aten"
    return is_atens and has_examples and all(x.meta.strided for x in op.tensors)


def _fake(x):
    if not isinstance(x, Value):
        return _example(x)
    meta = x.meta
    return torch.empty_strided(meta.example_shape, [*map(_example, meta.strides)], dtype=meta.dtype, device=meta.device)


def verify_results(op):
    """Torch gives what the op says of its results."""
    with plain_tensors(), FakeTensorMode():
        args, kwargs = map_leaves(_fake, op.operator_arguments)
        try:
            results = corrected(op.target, args, op.target(*args, **kwargs))
        except Exception as error:
            require(False, op, f"torch raises {error!r}")
    for said, fake in zip(leaves(op.output), leaves(results), strict=False):
        if isinstance(said, Value):
            found = _described(Value(said.name, TensorMeta.of(fake)))
            require(_described(said) == found, op, f"torch makes {said.name} {found}, not {_described(said)}")


def _verify_new_ops(given, result):
    """Capture has had torch's word for the old ones."""
    old = {op.writes: op for op in _ops(given)}
    for op in _ops(result):
        before = old.get(op.writes)
        if before is not op and op.outputs and _can_be_run_on_fakes(op):
            if before is None or _signature(before) != _signature(op):
                verify_results(op)


def _writes(trace):
    """What its ops do besides giving results, in order."""
    return [op.mutates for op in _ops(trace) if op.mutates and "out" not in op.kwargs]


def _as_captured(target):
    """The one kernel of ours that takes over a write to an input stands for torch's."""
    return torch.ops.aten.native_batch_norm.default if target is batch_statistics else target


def _writes_to_inputs(forward):
    """Those that the caller can see, which no pass may drop or move."""
    ops = _lines(forward)[:-1]
    storages = Storages(forward.derive("", ops))
    writes = [op for op in ops if Storages.INPUTS in storages.groups(op.mutates)]
    return [(_as_captured(op.target), op.site, len(op.mutates)) for op in writes]


def _verify_pair(given, result):
    forward, backward = result
    require(_writes_to_inputs(forward) == _writes_to_inputs(given.forward), forward.end, "the writes have changed")
    if backward is not None:
        for saved, taken in zip(forward.results[1], backward.args, strict=False):
            is_alike = not isinstance(saved, Value) or _described(saved)[:3] == _described(taken)[:3]
            require(is_alike, forward.end, f"{saved.name} is saved, and taken as something else")


def checked(step):
    """A pass that also verifies what it gives."""

    def run(given, *args, **kwargs):
        result = step(given, *args, **kwargs)
        if result is given:
            return result
        try:
            for before, after in zip(given, result, strict=True) if isinstance(result, Pair) else [(given, result)]:
                if after is not before:
                    verify(after)
                    _verify_new_ops(before, after)
            if isinstance(result, Pair):
                _verify_pair(given, result)
            else:
                require(_writes(result) == _writes(given), result.end, "the writes have changed or moved")
        except BrokenTrace as error:
            raise BrokenTrace(f"after {step.__name__}, {error}") from None
        return result

    run.__name__ = step.__name__
    return run
