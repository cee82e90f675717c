"""Each pass that serves every device, called by itself on a small trace."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.passes.support import before_and_after, names
from thunder_amp._fusion.fusing import fuse
from thunder_amp._transforms.grad_mode import restore_grad_mode
from thunder_amp._transforms.loss import fuse_losses
from thunder_amp._transforms.matmul import fold_batched_products
from thunder_amp._transforms.simplifying import simplify
from thunder_amp._transforms.weights import cache_weight_casts

CAST = "convert_element_type"


def test_simplify_shares_casts_and_takes_private_writes_out_of_place():
    _, after = before_and_after(
        simplify, lambda x, w: (x @ w).relu_() + w @ x, torch.ones(2, 2), torch.ones(2, 2), on_both=True
    )
    assert names(after.forward) == [CAST, CAST, "mm", "relu", "mm", "add_Tensor"]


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
