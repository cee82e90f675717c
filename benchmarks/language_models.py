"""GPT-2 and Llama in plain torch, with random weights and a static key-value cache. They need no transformers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    positions: int = 1024

    @property
    def head_width(self) -> int:
        return self.width // self.heads


GPT2_124M = Config(vocabulary=50304, width=768, hidden=3072, layers=12, heads=12, key_heads=12)
LLAMA_1B = Config(vocabulary=32000, width=2048, hidden=5632, layers=22, heads=32, key_heads=4)  # TinyLlama's sizes


class Past(NamedTuple):
    """One layer's part of the cache."""

    keys: Tensor
    values: Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, past: Past | None) -> Tensor:
    """Causal attention. With a cache, the new keys and values are written to it, and all that it holds are read."""
    grouped = q.shape[1] != k.shape[1]
    if past is None:
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    else:
        keys = past.keys.index_copy_(2, positions, k.to(past.keys.dtype))
        values = past.values.index_copy_(2, positions, v.to(past.values.dtype))
        visible = torch.arange(keys.shape[2], device=q.device) <= positions[:, None]
        attended = F.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=grouped)
    return attended.transpose(1, 2).flatten(2)


def split_heads(x: Tensor, head_width: int) -> Tensor:
    return x.unflatten(-1, (-1, head_width)).transpose(1, 2)


class GPT2Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.norm1, self.norm2 = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.qkv, self.out = nn.Linear(config.width, 3 * config.width), nn.Linear(config.width, config.width)
        self.up, self.down = nn.Linear(config.width, config.hidden), nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor, positions: Tensor, past: Past | None) -> Tensor:
        q, k, v = (split_heads(t, self.head_width) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(attend(q, k, v, positions, past))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class LlamaLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.norm1, self.norm2 = RMSNorm(config.width), RMSNorm(config.width)
        self.q, self.out = (nn.Linear(config.width, config.width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(config.width, config.key_heads * config.head_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(config.width, config.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, past: Past | None) -> Tensor:
        h = self.norm1(x)
        q, k, v = (split_heads(layer(h), self.head_width) for layer in (self.q, self.k, self.v))
        x = x + self.out(attend(rotate(q, cos, sin), rotate(k, cos, sin), v, positions, past))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class LanguageModel(nn.Module):
    """`model(tokens, labels)` is the loss. `model(tokens, positions=..., cache=...)` is the next token's logits."""

    head: nn.Linear

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def hidden_states(self, tokens: Tensor, positions: Tensor, cache: list[Past] | list[None]) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        cache: list[Past] | None = None,
    ) -> Tensor:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.hidden_states(tokens, positions, cache or [None] * self.config.layers)
        if labels is None:
            return self.head(x[:, -1])
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())

    def empty_cache(self, batch: int, length: int, dtype: torch.dtype = torch.bfloat16) -> list[Past]:
        shape = (batch, self.config.key_heads, length, self.config.head_width)
        weight = self.embedding.weight
        return [Past(*(weight.new_zeros(shape, dtype=dtype) for _ in Past._fields)) for _ in range(self.config.layers)]


class GPT2(LanguageModel):
    """Learned positions, LayerNorm, GELU, and an output layer tied to the embedding."""

    def __init__(self, config: Config = GPT2_124M) -> None:
        super().__init__(config)
        self.head.weight = self.embedding.weight
        self.places = nn.Embedding(config.positions, config.width)
        nn.init.normal_(self.places.weight, std=0.02)
        self.layers = nn.ModuleList(GPT2Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def hidden_states(self, tokens: Tensor, positions: Tensor, cache: list[Past] | list[None]) -> Tensor:
        x = self.embedding(tokens) + self.places(positions)
        for layer, past in zip(self.layers, cache, strict=True):
            x = layer(x, positions, past)
        return self.norm(x)


class Llama(LanguageModel):
    """Rotary positions, RMSNorm, grouped-query attention and SwiGLU."""

    frequencies: Tensor

    def __init__(self, config: Config = LLAMA_1B) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(LlamaLayer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width)
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, config.head_width, 2) / config.head_width))

    def hidden_states(self, tokens: Tensor, positions: Tensor, cache: list[Past] | list[None]) -> Tensor:
        angles = positions[:, None] * self.frequencies
        angles = torch.cat([angles, angles], -1)
        cos, sin, x = angles.cos(), angles.sin(), self.embedding(tokens)
        for layer, past in zip(self.layers, cache, strict=True):
            x = layer(x, cos, sin, positions, past)
        return self.norm(x)
