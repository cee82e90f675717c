"""A kernel reads a weight without clearing the mark by which the weight cache sees writes."""

import gc
import weakref

import torch
from torch import nn

import thunder_amp
from tests.helpers import assert_same
from thunder_amp._cache import watch


def test_a_weight_that_is_marked_after_the_first_call_stays_marked_and_is_not_kept_alive():
    def scaled(weight):
        return weight * 2 + 1

    fn, flat = thunder_amp.jit(scaled), torch.randn(32)
    weights = [nn.Parameter(part, requires_grad=False) for part in flat.split(16)]
    fn(weights[0])
    assert watch.mark(flat)
    for weight in (*weights, *weights):
        assert_same(fn(weight), scaled(weight))
        assert watch.is_marked(flat)
    flat.neg_()
    assert watch.mark(flat)
    assert_same(fn(weights[1]), scaled(weights[1]))
    storage = weakref.ref(flat.untyped_storage())
    del flat, weights, weight
    gc.collect()
    assert storage() is None
