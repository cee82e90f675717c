"""The verifier notices each kind of fault, and the passes that have no tests elsewhere, on traces written by hand."""

import dataclasses

import pytest
import torch

from tests.helpers import unfused
from tests.real_results import with_checks
from tests.verifier import BrokenTrace, checked, verify
from thunder_amp._fusion.batching import batch_casts
from thunder_amp._ir import Builder, Names, Op, Site, Trace, in_dependency_order
from thunder_amp._jit import pipeline
from thunder_amp._transforms.memory import delete_after_last_use
from thunder_amp._transforms.passes import Context, Pair
from thunder_amp._transforms.recompute import recompute_cheap_values
from thunder_amp._transforms.simplifying import simplify

aten = torch.ops.aten

CONTEXT = Context({}, "auto", select=lambda op: True, is_slow=lambda op: False, compile=None)


@pytest.fixture
def build():
    return Builder(Names(), Site(), torch.device("cpu"))


def trace_of(build, inputs, results):
    ops, build.ops = build.ops, []
    return Trace("computation", inputs, ops, results, build.names, "By hand")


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
    with pytest.raises(BrokenTrace, match="writes have changed"):
        checked(lambda trace, context: trace.derive("", trace.ops[::-1]))(trace_of(build, [x, y], ()), CONTEXT)


def test_a_write_to_an_input_that_a_pass_of_both_traces_drops(build):
    x = build.value([2], torch.float32)
    build.call(aten.zero_.default, (x,), None, mutates=(x.name,))
    pair = Pair(trace_of(build, [x], ((), ())), None)
    with pytest.raises(BrokenTrace, match="writes have changed"):
        checked(lambda pair, context: Pair(pair.forward.derive("", []), None))(pair, CONTEXT)


def test_simplify_drops_views_that_undo_each_other_and_dead_code(build):
    x = build.value([2, 3], torch.float32)
    build.pointwise(aten.cos.default, x)
    y = build.pointwise(aten.sin.default, build.transposed(build.transposed(x)))
    (op,) = simplify(trace_of(build, [x], ((y,), ())), CONTEXT).ops
    assert (op.target, op.reads) == (aten.sin.default, (x.name,))


def test_the_narrow_source_of_a_cast_is_saved(build):
    x, grad = build.value([4], torch.float32), build.value([4], torch.float32)
    narrow = build.call(aten.mm.default, (x, x), build.value([4], torch.bfloat16))
    wide = build.cast(narrow, torch.float32)
    forward = trace_of(build, [x], ((build.pointwise(aten.sin.default, wide),), (wide,)))
    backward = trace_of(build, [wide, grad], (build.pointwise(aten.mul.Tensor, grad, wide),))
    forward, backward = checked(recompute_cheap_values)(Pair(forward, backward), CONTEXT)
    assert [value.name for value in forward.results[1]] == [narrow.name] and backward.ops[0].is_cast


@pytest.mark.parametrize("is_slow", [False, True])
def test_beside_slow_products_the_rest_of_a_saved_views_base_is_used_too(build, is_slow):
    x, grad = build.value([4, 4], torch.float32), build.value([4], torch.float32)
    both = build.call(aten.mm.default, (x, x), build.like(x.meta))
    first, second = (build.view(aten.select.int, (both, 0, i), build.like(grad.meta)) for i in range(2))
    sine = build.pointwise(aten.sin.default, second)
    forward = trace_of(build, [x], ((build.pointwise(aten.add.Tensor, first, sine),), (first, sine)))
    result = build.pointwise(aten.mul.Tensor, build.pointwise(aten.mul.Tensor, grad, first), sine)
    pair = Pair(forward, trace_of(build, [first, sine, grad], (result,)))
    forward, _ = checked(recompute_cheap_values)(pair, dataclasses.replace(CONTEXT, is_slow=lambda op: is_slow))
    assert {value.name for value in forward.results[1]} == ({both.name} if is_slow else {first.name, sine.name})


def test_a_value_is_deleted_after_its_last_use(build):
    x = build.value([2], torch.float32)
    first = build.pointwise(aten.sin.default, x)
    trace = delete_after_last_use(trace_of(build, [x], (build.pointwise(aten.cos.default, first),)))
    verify(trace)
    assert [op.sym.name for op in trace.ops] == ["sin", "cos", "python_del"]
    with pytest.raises(BrokenTrace, match="after it is deleted"):
        verify(trace.derive("", [*trace.ops, Op.call(aten.sin.default, (first,), build.like(x.meta))]))


def test_casts_of_cuda_gradients_share_a_launch():
    build = Builder(Names(), Site(), torch.device("cuda", 0))
    narrow = [build.value([2], torch.bfloat16) for _ in range(3)]
    wide = [build.cast(x, torch.float32) for x in narrow]
    trace = trace_of(build, narrow, (*wide[:2], build.pointwise(aten.sin.default, wide[2])))
    batched = checked(batch_casts)(trace, CONTEXT)
    assert [op.sym.name for op in batched.ops] == ["batched_cast0", "convert_element_type", "sin"]
