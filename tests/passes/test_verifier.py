"""The verifier notices each kind of fault, on traces written by hand."""

import pytest
import torch

from tests.helpers import unfused
from tests.passes.support import CONTEXT, trace_of
from tests.real_results import with_checks
from tests.verifier import BrokenTrace, checked, verify
from thunder_amp._ir import Trace, in_dependency_order
from thunder_amp._jit import pipeline
from thunder_amp._transforms.passes import Pair

aten = torch.ops.aten


def test_a_use_before_the_definition(build):
    x = build.value([2], torch.float32)
    trace = trace_of(build, [x], (build.pointwise(aten.sin.default, build.pointwise(aten.cos.default, x)),))
    with pytest.raises(BrokenTrace, match="before it is defined"):
        verify(trace.derive("", trace.ops[::-1]))
    verify(trace.derive("", in_dependency_order(trace.ops[::-1])))


def test_a_name_with_two_layouts(build):
    x = build.value([2, 2], torch.float32)
    flipped = type(x)(x.name, build.transposed(x).meta)
    with pytest.raises(BrokenTrace, match="something else"):
        verify(trace_of(build, [x], (build.pointwise(aten.sin.default, flipped),)))


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "problem"),
    [
        (aten.cos.default, [2, 3], torch.bfloat16, "torch makes"),
        (aten.cos.default, [3, 2], torch.float32, "torch makes"),
        (aten.t.default, [3, 2], torch.float32, "torch makes"),  # its strides are not contiguous
        (aten.linalg_cross.default, [2, 3], torch.float32, "torch raises"),
    ],
)
def test_a_new_op_whose_result_is_not_torchs(build, target, shape, dtype, problem):
    x = build.value([2, 3], torch.float32)
    trace = trace_of(build, [x], ())
    build.call(target, (x,), build.value(shape, dtype))
    with pytest.raises(BrokenTrace, match=problem):
        checked(lambda trace, context: trace.derive("", build.ops))(trace, CONTEXT)


@pytest.mark.parametrize(
    ("kernel", "is_view", "problem"),
    [
        (lambda x: x.double(), False, "torch.float64"),
        (lambda x: x.repeat(2, 1), False, r"\[4, 3\]"),
        (lambda x: x.t().contiguous().t(), False, "has the strides"),
        (lambda x: x[:], False, "is not new"),
        (lambda x: x.clone(), True, "is no view"),
    ],
)
def test_a_kernel_whose_real_result_is_not_as_stated(build, kernel, is_view, problem):
    x, y = (build.value([2, 3], torch.float32) for _ in range(2))
    build.call(kernel, (x,), y, name="kernel", views={y.name: x.name} if is_view else {})
    with pytest.raises(BrokenTrace, match=problem):
        with_checks(trace_of(build, [x], (y,))).to_function()(torch.ones(2, 3))


@pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")
def test_a_broken_trace_fails_a_test_that_allows_running_eagerly(monkeypatch):
    def reversing(trace, context):
        return trace.derive("Reversal", trace.ops[::-1])

    monkeypatch.setattr(pipeline, "fuse", reversing)
    with pytest.raises(BrokenTrace, match="after reversing"):
        unfused(lambda x: x.sin().cos())(torch.ones(2))


def test_writes_that_change_places(build):
    x, y = build.value([2], torch.float32), build.value([2], torch.float32)
    for target in (x, y):
        build.call(aten.zero_.default, (target,), None, mutates=(target.name,))
    with pytest.raises(BrokenTrace, match="moved across"):
        checked(lambda trace, context: trace.derive("", trace.ops[::-1]))(trace_of(build, [x, y], ()), CONTEXT)


def test_a_write_to_an_input_that_a_pass_of_both_traces_drops(build):
    x = build.value([2], torch.float32)
    build.call(aten.zero_.default, (x,), None, mutates=(x.name,))
    pair = Pair(trace_of(build, [x], ((), ())), None)
    with pytest.raises(BrokenTrace, match="writes have changed"):
        checked(lambda pair, context: Pair(pair.forward.derive("", []), None))(pair, CONTEXT)


def in_the_backward(change, build, inputs, result):
    """Runs a pass that makes `change` to the ops of a backward."""
    pair = Pair(Trace("computation", [], [], ((), ()), build.names, "By hand"), trace_of(build, inputs, (result,)))
    backward = pair.backward.derive("", change(pair.backward.ops))
    return checked(lambda pair, context: Pair(pair.forward, backward))(pair, CONTEXT)


@pytest.mark.parametrize(
    ("order", "problem"),
    [
        ([0, 2, 1, 3], "moved across"),  # a read and a write
        ([0, 1, 3, 2], "moved across"),  # two writes
        ([0, 1, 3], "a write has gone"),
    ],
)
def test_a_change_in_what_is_seen_of_a_temporary(build, order, problem):
    x = build.value([2], torch.float32)
    y = build.pointwise(aten.cos.default, x)
    build.pointwise(aten.sin.default, y)
    for write in (aten.zero_.default, aten.exp_.default):
        result = build.like(y.meta)
        build.call(write, (y,), result, mutates=(y.name,), views={result.name: y.name})
    with pytest.raises(BrokenTrace, match=problem):
        in_the_backward(lambda ops: [ops[index] for index in order], build, [x], y)


@pytest.mark.parametrize(
    ("target", "is_view", "problem"),
    [
        (aten.alias.default, False, "is not new"),
        (aten.sin.default, True, "is no view"),
        (aten.sin_.default, True, "its write"),
    ],
)
def test_a_new_op_that_misstates_its_memory(build, target, is_view, problem):
    x, y = (build.value([2], torch.float32) for _ in range(2))
    trace = trace_of(build, [x], ())
    build.call(target, (x,), y, views={y.name: x.name} if is_view else {})
    with pytest.raises(BrokenTrace, match=problem):
        checked(lambda trace, context: trace.derive("", build.ops))(trace, CONTEXT)
