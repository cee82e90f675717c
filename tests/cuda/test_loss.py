"""The fused output layer and cross-entropy on CUDA."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.cuda import launches, standin
from tests.cuda.support import EXECUTORS, needs_cuda, randn
from tests.helpers import ROUNDED, assert_like_eager, gradients
from thunder_amp._transforms.loss import _blocks

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error:.*runs unfused")]

CLASSES = 1100
LOSSES = {
    "smoothed, in autocast's dtypes": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].float().flatten(0, 1), y[:, 1:].flatten()),
}


def step(jit, head, loss, returns_logits, dtype=torch.bfloat16, **options):
    x, labels = randn(2, 16, 32, requires_grad=True), torch.randint(CLASSES, (2, 16))
    labels[0, 3] = -100
    compiled = jit(lambda x, y: (loss(z := head(x), y), z if returns_logits else None), **options)
    with torch.autocast("cuda", dtype):
        value, logits = compiled(x, labels.cuda())
    return compiled, (value, logits, gradients(value * 1024, x, *head.parameters()))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("returns_logits", [False, True], ids=["blocked", "whole"])
@pytest.mark.parametrize("name, dtype", list(zip(LOSSES, (torch.float16, torch.bfloat16), strict=True)))
def test_values_and_gradients(name, dtype, returns_logits, executor, monkeypatch):
    monkeypatch.setitem(_blocks.BLOCK_ELEMENTS, "cuda", 16000)
    made = []

    def scenario(jit):
        head = nn.Linear(32, CLASSES).cuda()
        compiled, results = step(jit, head, LOSSES[name], returns_logits, dtype, executors=[executor])
        made.append(compiled)
        return results

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)
    forward = str(thunder.last_traces(made[-1])[-1])
    assert "aten._log_softmax" not in forward and ("blocked_softmax" in forward) != returns_logits


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_logits_are_never_whole(executor, monkeypatch):
    monkeypatch.setitem(_blocks.BLOCK_ELEMENTS, "cuda", 300_000)
    head, x = nn.Linear(32, 16 * CLASSES).cuda(), randn(512, 32)
    labels = torch.randint(CLASSES, (512,)).cuda()
    compiled = thunder_amp.jit(lambda x, y: F.cross_entropy(head(x).float(), y), executors=[executor])

    def train():
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(x, labels)
        loss.backward()

    for _ in range(2):  # the first call tunes kernels, on memory of its own
        head.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        launches.count(train)  # the stand-in's values would take memory too
    assert torch.cuda.max_memory_allocated() - before < 512 * 16 * CLASSES * 2 / 2


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_few_classes_with_ignored_rows(reduction, executor):
    """The loss's backward shares a kernel with the softmax's, unless classes have weights."""

    def scenario(jit):
        def losses(a, b, target, weight):
            return [F.cross_entropy(x, target, w, reduction=reduction) for x, w in ((a, None), (b, weight))]

        fn, results = jit(losses, executors=[executor]), []
        for target in ([3, -100, 0, 9], [-100] * 4):
            logits = [randn(4, 10, requires_grad=True) for _ in range(2)]
            values = fn(*logits, torch.tensor(target).cuda(), randn(10).abs())
            results.append((values, gradients(values, *logits)))
        if fn is not losses:
            lines = [op.sym.name for op in thunder.last_backward_traces(fn)[-1].bound_symbols]
            assert sum("nll_loss_backward" in line for line in lines) == 1
        return results

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)


@pytest.mark.skipif(not standin.is_active(), reason="on a GPU a failed assertion ends the process's use of CUDA")
@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("classes", [10, CLASSES], ids=["few classes", "blocked"])
def test_a_class_out_of_range_stops_a_warm_call(classes, executor, monkeypatch):
    monkeypatch.setitem(_blocks.BLOCK_ELEMENTS, "cuda", 16000)
    head, x, labels = nn.Linear(32, classes).cuda(), randn(32, 32), torch.randint(classes, (32,))
    compiled = thunder_amp.jit(lambda x, y: F.cross_entropy(head(x).float(), y), executors=[executor])
    with torch.autocast("cuda", torch.bfloat16):
        for _ in range(2):
            compiled(x, labels.cuda())
        for wrong in (classes, -1):
            labels[5] = wrong
            with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
                compiled(x, labels.cuda())
