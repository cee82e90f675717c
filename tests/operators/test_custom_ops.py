"""Operators from torch.library, with each combination of registrations."""

import itertools

import pytest
import torch

from tests.helpers import unfused
from tests.operators.sample import DEVICES, VARIANTS, T, bf16, by_device, check, const, f32
from tests.operators.sample import Sample as S
from thunder_amp import UnsupportedError

_numbers = itertools.count()


def _define(implementation, cast_to, **options):
    op = torch.library.custom_op(f"thunder_amp_tests::op{next(_numbers)}", implementation, **options)
    for device in DEVICES if cast_to else ():
        op.register_autocast(device, cast_to)
    return op


def _product(x: torch.Tensor, w: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return x @ w * scale


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.scale = inputs[2]


def _product_backward(ctx, grad):
    x, w = ctx.saved_tensors
    return grad @ w.T * ctx.scale, x.T @ grad * ctx.scale, None


@by_device
@pytest.mark.parametrize("cast_to", [bf16, f32], ids=str)
@pytest.mark.parametrize("has_fake", [True, False], ids=["fake", "no fake"])
@pytest.mark.parametrize("has_backward", [True, False], ids=["backward", "no backward"])
def test_register_autocast(device, cast_to, has_fake, has_backward):
    op = _define(_product, cast_to, mutates_args=())
    if has_fake:
        op.register_fake(lambda x, w, scale=1.0: x.new_empty(len(x), w.shape[1]))
    if has_backward:
        op.register_autograd(_product_backward, setup_context=_save)

    def fn(x, w):
        y = op(x.sin(), w, 0.5)
        return y.tanh() if y.dtype is cast_to else None

    variant = VARIANTS["mixed in fp16"]
    assert check(S(fn, const(3, 4), const(4, 5)), variant, device)
    assert check(S(fn, T(3, 4), T(4, 5)), variant, device) == has_backward


@by_device
def test_an_operator_with_no_backward_may_run_where_none_is_asked_for(device):
    op = _define(_product, bf16, mutates_args=())
    op.register_fake(lambda x, w, scale=1.0: x.new_empty(len(x), w.shape[1]))
    sample = S(lambda x, w: (x @ w, op(x, w)), T(3, 4), T(4, 5))
    assert check(sample, VARIANTS["float32 in bf16"], device, roots=1)


@by_device
@pytest.mark.parametrize("has_fake", [True, False], ids=["fake", "no fake"])
def test_the_body_of_an_operator_with_no_rule_runs_under_the_callers_autocast(device, has_fake):
    op = _define(_product, None, mutates_args=())
    if has_fake:
        op.register_fake(_product)
    assert check(S(lambda x, w: op(x, w) + 1, const(3, 4), const(4, 5)), VARIANTS["float32 in bf16"], device)


def test_a_fake_implementation_that_overlooks_autocast_is_reported():
    op = _define(_product, None, mutates_args=())
    op.register_fake(lambda x, w, scale=1.0: x.new_empty(len(x), w.shape[1]))
    with torch.autocast("cpu"), pytest.raises(UnsupportedError, match="bfloat16.*its fake implementation says"):
        unfused(lambda x: op(x, x))(torch.ones(2, 2))


@by_device
@pytest.mark.parametrize("cast_to", [None, bf16, f32], ids=str)
@pytest.mark.parametrize("has_fake", [True, False], ids=["fake", "no fake"])
def test_an_operator_that_writes(device, cast_to, has_fake):
    def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        total += x
        return total * 2

    op = _define(accumulate, cast_to, mutates_args=["total"])
    if has_fake:
        op.register_fake(lambda total, x: torch.empty_like(total))

    def fn(total, x):
        own = total + 1
        return total * 3, op(total, x), op(own, x), total * 3, own * 3

    assert check(S(fn, const(3, 4), const(3, 4)), VARIANTS["float32 in bf16"], device)
