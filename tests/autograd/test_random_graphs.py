"""Random graphs with random sets of unused outputs give eager's gradients, and None where eager does.

THUNDER_AMP_PROGRAMS=1000 runs that many of each kind.
"""

import os
import random

import pytest
import torch

from tests.autograd.graphs import STATEMENTS, generate
from tests.helpers import eager, unfused
from thunder_amp._autograd import buckets

COUNT = int(os.environ.get("THUNDER_AMP_PROGRAMS", "20"))


@pytest.fixture(autouse=True, params=["whole", "in buckets"])
def cut(request, monkeypatch):
    if request.param == "in buckets":
        monkeypatch.setattr(buckets, "_LEAST_TO_CUT", 0)
        monkeypatch.setattr(buckets, "_SMALLEST", 1)
    return request.param


def first_order(loss, leaves, results):
    for result in results:
        result.retain_grad()
    loss.backward()
    return [x.grad for x in (*leaves, *results)]


def for_some(loss, leaves, results):
    return torch.autograd.grad(loss, [leaves[1], results[-1]], allow_unused=True)


def second_order(loss, leaves, results):
    slopes = torch.autograd.grad(loss, [*leaves, *results], create_graph=True, allow_unused=True)
    (loss + sum(slope.square().sum() for slope in slopes if slope is not None)).backward()
    return slopes, [x.grad for x in leaves]


def third_order(loss, leaves, results):
    for _ in range(2):
        slopes = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
        loss = loss + sum(slope.sin().sum() for slope in slopes if slope is not None)
    return torch.autograd.grad(loss, leaves, allow_unused=True)


def batched(loss, leaves, results):
    scales = torch.tensor([1.0, -2.0], dtype=loss.dtype)
    return torch.autograd.grad(loss, leaves, scales, is_grads_batched=True, allow_unused=True)


@pytest.mark.parametrize("differentiate", [first_order, for_some, second_order, third_order, batched])
def test_like_eager(differentiate, cut):
    compared = 0
    for seed in range(COUNT):
        graph = generate(random.Random(f"{differentiate.__name__} {cut} {seed}"), STATEMENTS)

        def outcome(jit, graph=graph):
            leaves, results = graph.run(jit)
            gradients = differentiate(graph.loss(results), leaves, [x for x in results if x.requires_grad])
            return results, [x.requires_grad for x in results], gradients, torch.rand(())

        try:
            want = outcome(eager)
        except (RuntimeError, IndexError):  # nothing needs a gradient, or eager cannot batch its backward
            continue
        try:
            torch.testing.assert_close(outcome(unfused), want, rtol=1e-9, atol=1e-9)
        except Exception as error:
            raise AssertionError(repr(graph)) from error
        compared += 1
    assert compared > COUNT / 2
