"""Each pass that needs no backend, called by itself on a small trace."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, unfused
from tests.passes.support import CONTEXT, before_and_after, names, trace_of
from tests.verifier import BrokenTrace, checked, verify
from thunder_amp._cache import CachedCasts, Request
from thunder_amp._fusion import choose
from thunder_amp._fusion.flattening import flatten_rows
from thunder_amp._fusion.fusing import fuse
from thunder_amp._fusion.views import merge_views
from thunder_amp._ir import Op
from thunder_amp._jit import pipeline
from thunder_amp._transforms.autocast import emit_backward_casts
from thunder_amp._transforms.batching import batch_casts
from thunder_amp._transforms.freeing import delete_after_last_use
from thunder_amp._transforms.grad_mode import restore_grad_mode
from thunder_amp._transforms.gradients import separate_gradients
from thunder_amp._transforms.linear import fold_views_into_products, transpose_in_cache
from thunder_amp._transforms.loss import fuse_losses
from thunder_amp._transforms.masks import share_masks
from thunder_amp._transforms.matmul import fold_batched_products
from thunder_amp._transforms.passes import Pair
from thunder_amp._transforms.simplifying import simplify
from thunder_amp._transforms.weights import cache_weight_casts

aten = torch.ops.aten

CAST = "convert_element_type"


def test_simplify_shares_casts_and_takes_private_writes_out_of_place():
    _, after = before_and_after(
        simplify, lambda x, w: (x @ w).relu_() + w @ x, torch.ones(2, 2), torch.ones(2, 2), on_both=True
    )
    assert names(after.forward) == [CAST, CAST, "mm", "relu", "mm", "add_Tensor"]


OVERLAPS = {
    "a view": (lambda x, y: [(x + y.view(2, 3)).sin()], 6),
    "a sum with a term that is absent": (lambda x, y: [(x + y.view(2, 3)).sin(), x.cos()], 6),
    "the cotangent and a view": (lambda x, y: [y.view(2, 3) + x], 6),
    "a part of a larger whole": (lambda x, y: [torch.cat([torch.ones(9, 3), x + y.view(2, 3)]).sin()], 6),
    "a row": (lambda x, y: [(x + torch.stack([y, torch.ones(3)])).sin()], 3),
}


@pytest.mark.parametrize("jit", [unfused, partitioned])
@pytest.mark.parametrize(("fn", "length"), OVERLAPS.values(), ids=OVERLAPS)
def test_gradients_of_the_same_elements_accumulate_apart(fn, length, jit):
    def scenario(jit):
        compiled, x, y = jit(fn), torch.randn(2, 3, requires_grad=True), torch.randn(length, requires_grad=True)
        for _ in range(3):
            compiled(x, y)[0].square().sum().backward()
        return x.grad, y.grad

    assert_like_eager(scenario, jit)


def test_two_views_of_one_gradient_accumulate_apart_at_any_size():
    """Here eager's leaves share their `.grad`, and so accumulate too much."""
    compiled = unfused(lambda x, y: torch.cat([x.view(-1, 2) + y.view(-1, 2), y.view(-1, 2).detach()]).sin())
    for length in (4, 6, 10):
        x, y = torch.randn(length, requires_grad=True), torch.randn(length, requires_grad=True)
        for _ in range(3):
            compiled(x, y).sum().backward()
        assert_same([x.grad, y.grad], [3 * (x + y).cos()] * 2)


def test_gradients_that_lie_side_by_side_are_not_copied():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    before, after = before_and_after(separate_gradients, lambda x, y: torch.cat([x, y]).sin(), x, y)
    assert after is before


def test_the_weight_cache_takes_the_casts_of_weights_alone():
    before, after = before_and_after(cache_weight_casts, nn.Linear(4, 4), torch.ones(2, 4))
    assert names(before.forward) == [CAST, CAST, CAST, "addmm"]
    assert names(after.forward) == ["weight_cache0", CAST, "addmm"]
    assert {request.name for request in after.forward.ops[0].target.requests} == {"weight", "bias"}


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_write_that_may_reach_a_weight_is_followed_by_another_look_up(overlaps):
    layer = nn.Linear(4, 4, bias=False)

    def twice(x):
        first = layer(x)
        x.neg_()
        return first + layer(x)

    _, after = before_and_after(cache_weight_casts, twice, layer.weight.data[:2] if overlaps else torch.ones(2, 4))
    lines = [name for name in names(after.forward) if name.startswith(("weight_cache", "neg_"))]
    assert lines == ["weight_cache0", "neg_", *["weight_cache1"] * overlaps]


def test_a_batch_with_one_matrix_becomes_one_product():
    before, after = before_and_after(
        fold_batched_products,
        lambda x, w: torch.bmm(x, w.expand(3, -1, -1)),
        *(torch.ones(shape).bfloat16() for shape in [(3, 2, 4), (4, 5)]),
        on_both=True,
    )
    assert (names(before.forward), names(after.forward)) == (["bmm"], ["mm"])


def test_a_loss_saves_no_float32_logits():
    def widest(pair):
        return max(x.meta.numel for x in pair.forward.results[1] if x.meta.dtype is torch.float32)

    head, labels = nn.Linear(8, 600), torch.zeros(16, dtype=torch.int64)
    before, after = before_and_after(fuse_losses, lambda x: F.cross_entropy(head(x).float(), labels), torch.ones(16, 8))
    assert (widest(before), widest(after)) == (16 * 600, 16)


@pytest.mark.parametrize("training", [False, True])
def test_an_lstm_kernel_gets_grad_mode_if_it_has_a_backward(training):
    def layer(x, weight, bias, state):
        settings = False, [], 2, 2, 1, True, False, False, training
        with torch.autocast("cpu", enabled=False):
            return torch.ops.aten.mkldnn_rnn_layer(x, weight, weight, bias, bias, state, state, *settings)[0]

    weight = torch.ones(8, 2, requires_grad=training)
    _, after = before_and_after(restore_grad_mode, layer, torch.ones(3, 1, 2), weight, torch.ones(8), torch.ones(1, 2))
    assert ("with_grad_mode" in names(after.forward)) == training


def test_regions_end_at_products_and_a_lone_op_stays():
    def chain(x, w):
        return ((x.sin().cos() @ w) @ w).tanh()

    _, after = before_and_after(fuse, chain, *torch.ones(2, 64, 64).bfloat16())
    assert names(after) == ["Graph0", "mm", "mm", "tanh"]
    assert [op.sym.name for op in after.ops[0].subsymbols] == ["sin", "cos"]


def test_an_uncached_weight_is_cast_just_before_its_product():
    def chain(x, first, second):
        with torch.autocast("cpu", cache_enabled=False):
            return x @ first @ second

    _, after = before_and_after(fuse, chain, torch.ones(64, 64).bfloat16(), *map(nn.Parameter, torch.ones(2, 64, 64)))
    assert [name == "mm" for name in names(after)] == [False, True, False, True]


def test_simplify_drops_views_that_undo_each_other_and_dead_code(build):
    x = build.value([2, 3], torch.float32)
    build.pointwise(aten.cos.default, x)
    y = build.pointwise(aten.sin.default, build.transposed(build.transposed(x)))
    (op,) = simplify(trace_of(build, [x], ((y,), ())), CONTEXT).ops
    assert (op.target, op.reads) == (aten.sin.default, (x.name,))


def test_a_value_is_deleted_after_its_last_use(build):
    x = build.value([2], torch.float32)
    first = build.pointwise(aten.sin.default, x)
    trace = checked(delete_after_last_use)(trace_of(build, [x], (build.pointwise(aten.cos.default, first),)), CONTEXT)
    verify(trace)
    assert [op.sym.name for op in trace.ops] == ["sin", "cos", "python_del"]
    with pytest.raises(BrokenTrace, match="after it is deleted"):
        verify(trace.derive("", [*trace.ops, Op.call(aten.sin.default, (first,), build.like(x.meta))]))


def test_casts_of_cuda_gradients_share_a_launch(build_for_cuda):
    build = build_for_cuda
    narrow = [build.value([2], torch.bfloat16) for _ in range(3)]
    wide = [build.cast(x, torch.float32) for x in narrow]
    trace = trace_of(build, narrow, (*wide[:2], build.pointwise(aten.sin.default, wide[2])))
    batched = checked(batch_casts)(trace, CONTEXT)
    assert [op.sym.name for op in batched.ops] == ["batched_cast0", "convert_element_type", "sin"]


def test_a_transpose_and_a_cuda_product_become_one_linear(build, build_for_cuda):
    def folded(build):
        x, weight = build.value([4, 8], torch.bfloat16), build.value([2, 8], torch.bfloat16)
        y = build.call(aten.mm.default, (x, build.transposed(weight)), build.value([4, 2], torch.bfloat16))
        context = replace(CONTEXT, select=lambda op: None)
        trace = checked(fold_views_into_products)(trace_of(build, [x, weight], (y,)), context)
        return [op.sym.name for op in trace.ops]

    assert folded(build_for_cuda) == ["linear"] and folded(build) == ["t", "mm"]


@pytest.mark.parametrize("is_returned", [False, True])
def test_the_cache_transposes_a_copy_that_only_a_product_reads(is_returned, build_for_cuda):
    build = build_for_cuda
    x, weight = build.value([4, 8], torch.bfloat16), build.value([2, 8], torch.float32)
    lookup = CachedCasts([Request("weight", torch.bfloat16)], "auto")
    (copy,) = build.call(lookup, [weight], [build.value([2, 8], torch.bfloat16)], name="weight_cache0")
    y = build.call(aten.mm.default, (x, build.transposed(copy)), build.value([4, 2], torch.bfloat16))
    trace = trace_of(build, [x, weight], ((y, copy) if is_returned else (y,), ()))
    ops = checked(transpose_in_cache)(Pair(trace, None), replace(CONTEXT, select=lambda op: None)).forward.ops
    assert [op.sym.name for op in ops[1:]] == (["t", "mm"] if is_returned else ["mm"])
    assert ops[0].target.requests[0].transposed != is_returned


@pytest.mark.parametrize("is_returned", [False, True])
def test_the_work_between_cuda_products_runs_on_matrices(is_returned, build, build_for_cuda):
    def flattened(build):
        x = build.value([6, 6], torch.bfloat16)
        first = build.call(aten.mm.default, (x, x), build.like(x.meta))
        y = build.pointwise(aten.sin.default, build.reshape(first, [2, 3, 6]))
        second = build.call(aten.mm.default, (build.reshape(y, [6, 6]), x), build.like(x.meta))
        trace = trace_of(build, [x], ((second, y) if is_returned else (second,), ()))
        context = replace(CONTEXT, select=lambda op: op.target is not aten.mm.default or None)
        return [op.sym.name for op in checked(flatten_rows)(Pair(trace, None), context).forward.ops]

    stacked = ["mm", "reshape", "sin", "reshape", "mm"]
    assert flattened(build) == stacked
    assert flattened(build_for_cuda) == (stacked if is_returned else ["mm", "sin", "mm"])


def test_the_views_of_one_tensor_become_one_line():
    def products(x):
        first, second = x.unflatten(1, (2, 4)).unbind(1)
        return first @ second.t()

    before, after = before_and_after(merge_views, products, torch.ones(30, 8, dtype=torch.bfloat16))
    assert sum(op.is_view for op in before.ops) == 3
    assert [op.sym.name for op in after.ops] == ["views0", "mm"]


def test_equal_masks_are_built_once():
    def layers(x):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, torch.ones(4, 4).tril().bool())
        return x

    before, after = before_and_after(share_masks, layers, torch.ones(1, 2, 4, 8))
    assert [names(pair.forward).count("tril") for pair in (before, after)] == [3, 1]


def test_a_checkpoints_backward_gets_its_casts():
    def checkpointed(x, w):
        return checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False)

    x, w = torch.ones(2, 2), nn.Parameter(torch.ones(2, 2))
    before, after = before_and_after(emit_backward_casts, checkpointed, x, w)
    reasons = [[op.reason.text for op in pair.backward.ops if op.reason] for pair in (before, after)]
    assert reasons == [[], ["cpu autocast runs matmul in bfloat16"] * 2]


def test_each_pass_is_called_by_a_test_in_this_folder():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    called = set(re.findall(r"(?:before_and_after|checked)\(\s*(\w+)", tests))
    listed = {step.__name__ for steps in (pipeline.lowering, pipeline.finishing) for step in steps(choose(None))}
    assert len(listed) > 20 and listed - called == set()
