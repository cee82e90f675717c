"""Without a backward, the work between products runs on matrices, and the cache holds the weights' transposes."""

import weakref

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.cuda import launches
from tests.cuda.support import EXECUTORS, Block, LlamaBlock, needs_cuda, randn
from tests.helpers import ROUNDED, assert_same
from thunder_amp._cache import cache_info, clear_cache
from thunder_amp._jit import pipeline

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error:.*runs unfused")]


def infer(fn, *args):
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        return fn(*args)


def is_flattened(fn):
    return any(getattr(trace, "made_by", None) == "Flattening of rows" for trace in thunder.last_traces(fn))


# Rows, columns and the stack's sizes are all 8, so that a mistaken dimension gives wrong values and no error.
ROW_BY_ROW = {
    "an activation": F.gelu,
    "a layer norm": lambda y: F.layer_norm(y, (8,)),
    "a root mean square": lambda y: y * torch.rsqrt(y.float().pow(2).mean(2, keepdim=True) + 1e-6),
    "a softmax": lambda y: y.softmax(2) * 8,
    "a mask": lambda y: y.masked_fill(y == y.amax(-1, keepdim=True), 0),
}
ACROSS_ROWS = {
    "a norm of two dimensions": lambda y: F.layer_norm(y, (8, 8)),
    "a softmax of columns": lambda y: y.softmax(1) * 8,
    "a mean of columns": lambda y: y - y.mean(1, keepdim=True),
    "a mean that loses its dimension": lambda y: y - y.mean(-1),
    "a mean of all": lambda y: y - y.mean(),
    "a transpose": lambda y: y.sin().transpose(0, 1) + y,
    "a table of positions": lambda y: y + y[0],
    "a triangle": lambda y: y.tril() * 2,
}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", [*ROW_BY_ROW, *ACROSS_ROWS])
def test_only_work_on_single_rows_is_flattened(name, executor):
    first, second, between = nn.Linear(8, 8).cuda(), nn.Linear(8, 8).cuda(), (ROW_BY_ROW | ACROSS_ROWS)[name]

    def model(x):
        return second(between(first(x)))

    fn, x = thunder_amp.jit(model, executors=[executor]), randn(8, 8, 8)
    assert_same(infer(fn, x), infer(model, x), ROUNDED)
    assert is_flattened(fn) == (name in ROW_BY_ROW)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("make", [Block, LlamaBlock])
def test_a_flattened_block_takes_any_size_and_no_more_launches(make, executor, monkeypatch):
    def compiled():
        model = nn.Sequential(make(32), make(32)).cuda()
        fn, x = thunder_amp.jit(lambda x: model(x), executors=[executor]), randn(4, 1, 32)
        infer(fn, x)
        return model, fn, launches.count(lambda: infer(fn, x))

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "flatten_rows", lambda pair, context: pair)
        stacked = compiled()[2]
    model, fn, flat = compiled()
    assert flat.gemms == stacked.gemms and flat.others <= stacked.others
    for x in (randn(4, 1, 32), randn(3, 5, 32), randn(2, 7, 32)):
        assert_same(infer(fn, x), infer(model, x), ROUNDED)
        assert is_flattened(fn)


def test_a_transposed_copy_follows_its_weight_and_is_no_second_copy():
    clear_cache()
    layer, x = nn.Linear(16, 8, bias=False).cuda(), randn(4, 16)
    fn, untransposed = thunder_amp.jit(layer), thunder_amp.jit(lambda x: x[:, :8] @ layer.weight)
    for _ in range(2):
        for _ in range(3):  # cast, found, recalled
            assert_same(infer(fn, x), infer(layer, x), ROUNDED)
            infer(untransposed, x)
        layer.weight.data.neg_()
    lookup, *lines = (op for op in thunder.last_traces(fn)[-1].ops if op.target)
    assert len(lines) == 2 and lines[1].sym.name == "mm"  # after the cast of `x`
    infer(untransposed, x), infer(fn, x), infer(fn, x)
    assert cache_info().bytes == layer.weight.numel() * 2
    (copy,) = map(weakref.ref, lookup.target(layer.weight))
    assert copy().shape == (16, 8)
    clear_cache()
    assert copy() is None
