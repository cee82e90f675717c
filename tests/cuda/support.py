"""What the CUDA tests share."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU or the stand-in (docs/cuda.md)")
needs_nvfuser = pytest.mark.skipif(not importlib.util.find_spec("nvfuser_direct"), reason="needs nvFuser")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
EXECUTORS = [pytest.param("nvfuser", marks=needs_nvfuser), pytest.param("inductor", marks=needs_triton)]


def randn(*shape, dtype=torch.float32, requires_grad=False):
    return torch.randn(shape).to(dtype).cuda().requires_grad_(requires_grad)


def mlp(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Block(nn.Module):
    """GPT-2's: LayerNorm, causal attention, GELU."""

    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out, self.mlp = nn.Linear(width, 3 * width), nn.Linear(width, width), mlp(width)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class LlamaBlock(nn.Module):
    """RMSNorm, rotary positions, three projections of one activation, SwiGLU."""

    def __init__(self, width, heads=4, positions=128):
        super().__init__()
        self.heads = heads
        self.scale1, self.scale2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)
        angles = torch.outer(torch.arange(positions), 1e4 ** -torch.linspace(0, 1, width // heads // 2)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def rotate(self, x):
        first, second = x.chunk(2, -1)
        return x * self.cos[: x.shape[2]] + torch.cat([-second, first], -1) * self.sin[: x.shape[2]]

    def forward(self, x):
        h = self.scale1 * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        q, k, v = (layer(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        h = self.scale2 * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Classifier(nn.Module):
    """An MLP that ends in its loss."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, 40)
        self.register_buffer("labels", torch.randint(40, (1024,)))

    def forward(self, x):
        logits = self.head(self.layers(x)).flatten(0, 1)
        return F.cross_entropy(logits, self.labels[: len(logits)])


MODELS = {"mlp": mlp, "block": Block, "llama": LlamaBlock, "classifier": Classifier}
