"""Checks the invariants of a trace. conftest.py has every pass of every compilation go through it."""

from collections import defaultdict

import torch
from thunder.core import prims
from torch._subclasses import FakeTensorMode

from thunder_amp._capture.tensors.corrections import corrected
from thunder_amp._cpu.batch_norm import batch_statistics
from thunder_amp._ir import Handle, Number, Op, Storages, TensorMeta, Value, leaves, map_leaves
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import schema_of
from thunder_amp._torch.storage import shares_memory
from thunder_amp._transforms.passes import Pair
from thunder_amp._unobserved import plain_tensors

aten = torch.ops.aten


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
    described = map_leaves(lambda x: x.meta if isinstance(x, Value) else x, (op.args, op.kwargs, op.output))
    return op.target, described, list(op.views), len(op.mutates)


def _can_be_run_on_fakes(op):
    numbers = [x for x in op.inputs if isinstance(x, Number)] + [x for y in op.tensors for x in y.meta.numbers]
    has_examples = all(x.example is not None for x in numbers) and not any(isinstance(x, Handle) for x in op.inputs)
    is_atens = isinstance(op.target, OpOverload) and op.target.namespace == "aten"
    return is_atens and has_examples and all(x.meta.strided for x in op.tensors)


def verify_results(op):
    """Torch gives what the op says of its results, and writes into no argument that the op does not name."""
    with plain_tensors(), FakeTensorMode():
        fakes = {x.name: x.meta.example() for x in op.inputs if isinstance(x, Value)}
        args, kwargs = map_leaves(
            lambda x: fakes[x.name] if isinstance(x, Value) else _example(x), op.operator_arguments
        )
        try:
            results = corrected(op.target, args, op.target(*args, **kwargs))
        except Exception as error:
            require(False, op, f"torch raises {error!r}")
    for said, fake in zip(leaves(op.output), leaves(results), strict=False):
        if isinstance(said, Value):
            found = _described(Value(said.name, TensorMeta.of(fake)))
            require(_described(said) == found, op, f"torch makes {said.name} {found}, not {_described(said)}")
            sources = [name for name, x in fakes.items() if shares_memory(fake, x)]
            if said.name in op.views:
                require(op.views[said.name] in sources or op.target is aten.reshape.default, op, "it is no view")
            else:
                require(not sources, op, f"{said.name} is not new, but lies in {sources}")
    parameters = schema_of(op.target).arguments
    arguments = {**dict(zip((x.name for x in parameters), op.args, strict=False)), **op.kwargs}
    written = leaves([arguments.get(x.name) for x in parameters if x.is_write])
    require({x.name for x in written if isinstance(x, Value)} <= set(op.mutates), op, "it does not state its write")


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


class _Accesses:
    """Which ops of a trace touch the memory that it writes into. Across a pass, an op is known by its results."""

    def __init__(self, trace, untouched):
        ops = _ops(trace)
        storages = Storages(trace.derive("", ops[:-1]))
        self.ops = {op.writes or op.mutates or op.sym.name: op for op in ops if not _only_renames(op)}
        self.position = {key: index for index, key in enumerate(self.ops)}
        self.users, self.written = defaultdict(set), {}
        for key, op in self.ops.items():
            for name in op.reads:
                if storages.base(name) not in untouched:
                    self.users[storages.group(name)].add(key)
            if op.mutates:
                self.written[key] = storages.groups(op.mutates)

    def conflicts(self):
        """Each write with each other op that uses its memory."""
        pairs = ((key, user) for key, groups in self.written.items() for group in groups for user in self.users[group])
        return {(key, user) for key, user in pairs if key != user}

    def comes_first(self, key, other):
        return self.position[key] < self.position[other]


def _only_renames(op):
    return op.sym is prims.python_del or (op.views and len(op.views) == len(op.outputs) and not op.mutates)


def _verify_order(given, result, untouched):
    """No op has moved across a write into memory that it uses, and no write has gone that a later op still sees."""
    before, after = _Accesses(given, untouched), _Accesses(result, untouched)
    for write, user in before.conflicts() & after.conflicts():
        is_in_order = before.comes_first(write, user) == after.comes_first(write, user)
        require(is_in_order, after.ops[user], f"it has moved across the write into {after.ops[write].mutates}")
    taken_over = {op.mutates for key, op in after.ops.items() if key not in before.ops}
    for write, groups in before.written.items():
        if write not in after.ops and before.ops[write].mutates not in taken_over:
            users = {user for group in groups for user in before.users[group] & after.users[group]}
            is_seen = any(before.comes_first(write, user) for user in users)
            require(not is_seen, before.ops[write], "a write has gone whose memory is read later")


def _as_captured(target):
    """The one kernel of ours that takes over a write to an input stands for torch's."""
    return aten.native_batch_norm.default if target is batch_statistics else target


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

    def run(given, *context):
        result = step(given, *context)
        if result is given:
            return result
        try:
            for before, after in zip(given, result, strict=True) if isinstance(result, Pair) else [(given, result)]:
                if after is not before:
                    verify(after)
                    _verify_new_ops(before, after)
                    _verify_order(before, after, context[0].untouched if context else ())
            if isinstance(result, Pair):
                _verify_pair(given, result)
            else:
                require(_writes(result) == _writes(given), result.end, "the writes have changed or moved")
        except BrokenTrace as error:
            raise BrokenTrace(f"after {step.__name__}, {error}") from None
        return result

    run.__name__ = step.__name__
    return run
