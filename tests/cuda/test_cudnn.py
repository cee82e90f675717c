"""The operators that torch chooses where cuDNN is on, as it is on a GPU. The stand-in has their arithmetic."""

import subprocess
import sys

import pytest
import thunder
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunder_amp
from tests.cuda.support import EXECUTORS, Block, needs_cuda, randn
from tests.helpers import ROUNDED, assert_like_eager, gradients

pytestmark = [needs_cuda, pytest.mark.usefixtures("with_cudnn"), pytest.mark.filterwarnings("error:.*runs unfused")]


def check(make_model, shapes, dtype, executor, operator, memory_format=torch.preserve_format):
    def scenario(jit):
        model, results = make_model().cuda(), []
        fn = jit(model, executors=[executor])
        for shape in shapes:
            x = randn(*shape).to(memory_format=memory_format).requires_grad_()
            with torch.autocast("cuda", dtype):
                y = fn(x)
            results.append((y, gradients(y, x, *model.parameters())))
        assert fn is model or operator in str(thunder.last_traces(fn)[-1])
        with torch.no_grad(), torch.autocast("cuda", dtype):
            return results, fn.eval()(x), dict(model.named_buffers())

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_attention(executor):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check(lambda: Block(64), [(2, 16, 64), (2, 12, 64)], torch.bfloat16, executor, "cudnn_attention")


FIRST_ATTENTION = """
import thunder, torch, thunder_amp

fn = thunder_amp.jit(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x), executors=["torch"])
for _ in range(2):
    fn(torch.ones(1, 2, 4, 8).cuda())
print(thunder.cache_misses(fn))
"""


def test_the_first_attention_in_a_process_is_traced_once(monkeypatch):
    """On an H100, torch 2.11 and later then move cuDNN to the front of the kernels that they prefer."""
    monkeypatch.delenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", raising=False)
    assert subprocess.check_output([sys.executable, "-c", FIRST_ATTENTION], text=True).split() == ["1"]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolution_and_batch_norm(memory_format, executor):
    def make_model():
        layers = nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 4, 1)
        return nn.Sequential(*layers).to(memory_format=memory_format)

    check(make_model, [(3, 4, 6, 6), (2, 4, 6, 6)], torch.float16, executor, "cudnn_batch_norm", memory_format)
