"""The workloads that the benchmarks share.

Each is a model and its batch. `Workload.prepare` gives one step of it, with its own bfloat16 region as under
Lightning; a training step includes the backward and a fused AdamW update.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Compiler = Callable[[nn.Module], Callable[..., Any]]
Built = tuple[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Step:
    """Call it to run one step."""

    model: nn.Module
    compiled: Callable[..., Any]
    batch: tuple[Tensor, ...]
    optimizer: torch.optim.Optimizer | None

    def __call__(self) -> Tensor:
        if self.optimizer is None:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                return self.compiled(*self.batch)
        with torch.autocast("cpu", torch.bfloat16):
            loss = self.compiled(*self.batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@dataclass(frozen=True)
class Workload:
    description: str
    build: Callable[[], Built]
    training: bool = False
    pretrained: bool = False  # needs transformers and a download

    def prepare(self, compiler: Compiler = lambda model: model) -> Step:
        """A fresh model, with the same weights and batch every time."""
        torch.manual_seed(0)
        model, batch = self.build()
        model.train(self.training)
        trainable = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trainable, lr=1e-4, fused=True) if self.training else None
        return Step(model, compiler(model), batch, optimizer)


class Block(nn.Module):
    """A pre-norm causal transformer block."""

    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Regression(nn.Module):
    """A model with its mean squared error."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(self.model(x), target)


class NextToken(nn.Module):
    """A Hugging Face causal language model with its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def blocks(count: int, width: int) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(count)))


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def _tiny() -> Built:
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), (torch.randn(4, 16),)


def _two_linears() -> Built:
    return nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 100)), (torch.randn(32, 1000),)


def _two_linears_training() -> Built:
    model, batch = _two_linears()
    return Regression(model), (*batch, torch.randn(32, 100))


def _one_token() -> Built:
    return blocks(4, 512), (torch.randn(1, 1, 512),)


def _blocks_training() -> Built:
    return Regression(blocks(2, 256)), (torch.randn(8, 128, 256), torch.randn(8, 128, 256))


def _fine_tuning() -> Built:
    return NextToken(distilgpt2()), (torch.randint(50257, (2, 16)),)


def _lora() -> Built:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return NextToken(get_peft_model(distilgpt2(), config)), (torch.randint(50257, (2, 16)),)


WORKLOADS = {
    "tiny": Workload("Linear(16,16)-ReLU-Linear, batch 4, inference", _tiny),
    "linears": Workload("Linear(1000,1000)-Linear(1000,100), batch 32, inference", _two_linears),
    "linears-train": Workload("Linear(1000,1000)-Linear(1000,100), batch 32, training", _two_linears_training, True),
    "token": Workload("4 transformer blocks of width 512, one token, inference", _one_token),
    "blocks-train": Workload("2 transformer blocks of width 256, batch 8 x 128, training", _blocks_training, True),
    "gpt2-train": Workload("distilgpt2, batch 2 x 16, fine-tuning", _fine_tuning, True, pretrained=True),
    "gpt2-lora": Workload("distilgpt2, batch 2 x 16, LoRA on a frozen base", _lora, True, pretrained=True),
}
