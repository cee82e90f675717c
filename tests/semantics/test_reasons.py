"""The reason for a recompilation names what changed, what it was and what it is."""

import re
import types

import pytest
import thunder
import torch

import thunder_amp
from tests.helpers import unfused

X = torch.ones(2)
Holder = types.SimpleNamespace


def _or_zero(held):
    return X * getattr(held, "scale", 0)


@pytest.mark.parametrize(
    ("fn", "old", "new", "reason"),
    [
        (lambda xs: torch.cat(xs), [X], [X, X + 1], "len(xs) is no longer 1, but 2"),
        (
            lambda d: X * sum(d.values()),
            {"a": 1, "b": 1},
            {"a": 1, "c": 1},
            "the keys of d differ: c is new, b is gone",
        ),
        (lambda ns: X.repeat(ns), [1, 2], [2, 2], "the items of ns are no longer [1, 2], but [2, 2]"),
        (lambda xs: X if xs else -X, [1], [], "xs is now empty"),
        (lambda act: act(X), torch.sin, torch.cos, "act is no longer sin, but cos"),
        (lambda act: act(X), _or_zero, lambda x: x, "act is no longer _or_zero, but <lambda>"),
        (_or_zero, Holder(scale=True), Holder(), "held.scale is no longer True: it is gone"),
    ],
)
def test_an_argument(fn, old, new, reason):
    compiled = unfused(fn)
    compiled(old), compiled(new)
    assert thunder_amp.explain(compiled).recompilations == [reason]


def test_a_buffer_that_changes_its_dtype_or_its_shape():
    module = torch.nn.Linear(2, 2)
    module.register_buffer("offset", torch.ones(1))
    compiled = unfused(lambda x: module(x) + module.offset)
    for offset in (torch.ones(1), torch.zeros(1), torch.ones(1).double(), torch.ones(2).double()):
        module.offset = offset
        assert torch.equal(compiled(X), module(X) + offset)
    assert thunder_amp.explain(compiled).recompilations == [
        "the dtype of module.offset is no longer torch.float32, but torch.float64",
        "the shape of module.offset is no longer [1], but [2]",
    ]


def test_a_modules_buffers_and_parameters_share_one_quick_test():
    compiled = unfused(torch.nn.BatchNorm1d(2).eval())
    compiled(X[None])
    quick_tests = re.findall(r"are_alike\((.*)\)", str(thunder.last_prologue_traces(compiled)[-1]))
    assert [len(arguments.split(",")) for arguments in quick_tests] == [1, 4]


def test_keywords_modes_and_the_nearest_trace():
    compiled = unfused(lambda x, mask=None, mode="a": x * len(mode))
    compiled(X, mode="a"), compiled(X, mask=None), compiled(X, mode="bb")
    with torch.no_grad():
        compiled(X)
    assert thunder_amp.explain(compiled).recompilations == [
        "the keyword arguments differ: mask is new, mode is gone",
        "mode is no longer 'a', but 'bb'",
        "grad mode is no longer True, but False",
    ]
