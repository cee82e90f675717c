"""The workloads that the benchmarks share.

Each is a model, as `from_pretrained` gives it, and its batch. `Workload.prepare` gives one step of it, with its own
bfloat16 region as under Lightning; a training step includes the backward and a fused AdamW update.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Compiler = Callable[[nn.Module], Callable[..., Any]]
Built = tuple[nn.Module, dict[str, Any]]
NEW_TOKENS = 16


@dataclass(frozen=True)
class Step:
    """Call it to run one step."""

    model: nn.Module
    compiled: Callable[..., Any]
    batch: dict[str, Any]
    optimizer: torch.optim.Optimizer | None
    autocast: bool
    cache_enabled: bool = True

    def __call__(self) -> Any:
        region = torch.autocast("cpu", torch.bfloat16, enabled=self.autocast, cache_enabled=self.cache_enabled)
        if self.optimizer is None:
            with torch.no_grad(), region:
                return self.compiled(**self.batch)
        with region:
            result = self.compiled(**self.batch)
        loss = result if isinstance(result, Tensor) else result.loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@dataclass(frozen=True)
class Workload:
    description: str
    build: Callable[[], Built]
    training: bool = False
    generates: bool = False

    def prepare(self, compiler: Compiler = lambda model: model, autocast: bool = True) -> Step:
        """A fresh model, with the same weights and batch every time."""
        torch.manual_seed(0)
        model, batch = self.build()
        model.train(self.training)
        trainable = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trainable, lr=1e-4, fused=True) if self.training else None
        if not self.generates:
            return Step(model, compiler(model), batch, optimizer, autocast)
        if compiler is torch.compile:  # its wrapper would pass generate() on to the uncompiled model
            model.forward = torch.compile(model.forward)
            return Step(model, model.generate, batch, None, autocast)
        return Step(model, compiler(model).generate, batch, None, autocast)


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
    """A Hugging Face causal language model that returns only its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def blocks(count: int, width: int) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(count)))


def pretrained(kind: str, name: str) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, f"AutoModel{kind}").from_pretrained(name)


def distilgpt2() -> nn.Module:
    return pretrained("ForCausalLM", "distilbert/distilgpt2")


def padded_text(rows: int, length: int) -> dict[str, Tensor]:
    """Token ids, of which every other row ends in padding."""
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[1::2, length * 3 // 4 :] = 0
    return {"input_ids": torch.randint(1000, 30000, (rows, length)) * mask, "attention_mask": mask}


def _next_tokens(model: nn.Module) -> Built:
    tokens = torch.randint(50257, (4, 128))
    return model, {"input_ids": tokens, "labels": tokens}


def _lora() -> Built:
    from peft import LoraConfig, get_peft_model

    return _next_tokens(get_peft_model(distilgpt2(), LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)))


def _classification() -> Built:
    model = pretrained("ForSequenceClassification", "distilbert/distilbert-base-uncased")
    return model, {**padded_text(8, 128), "labels": torch.randint(2, (8,))}


def _llama() -> Built:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32000, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4
    )
    return NextToken(LlamaForCausalLM(config)), {"tokens": torch.randint(32000, (4, 512))}


def _embedding() -> Built:
    return pretrained("", "sentence-transformers/all-MiniLM-L6-v2"), padded_text(16, 64)


def _resnet() -> Built:
    return pretrained("ForImageClassification", "microsoft/resnet-50"), {"pixel_values": torch.randn(4, 3, 224, 224)}


def _resnet_training() -> Built:
    model, batch = _resnet()
    return model, {**batch, "labels": torch.randint(1000, (4,))}


def _generation() -> Built:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return distilgpt2(), {"input_ids": torch.arange(100, 108)[None], "pad_token_id": 0, **lengths}


def _tiny() -> Built:
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), {"input": torch.randn(4, 16)}


def _two_linears() -> Built:
    return nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 100)), {"input": torch.randn(32, 1000)}


def _two_linears_training() -> Built:
    model, batch = _two_linears()
    return Regression(model), {"x": batch["input"], "target": torch.randn(32, 100)}


def _one_token() -> Built:
    return blocks(4, 512), {"input": torch.randn(1, 1, 512)}


def _blocks_training() -> Built:
    return Regression(blocks(2, 256)), {"x": torch.randn(8, 128, 256), "target": torch.randn(8, 128, 256)}


WORKLOADS = {
    "gpt2-train": Workload("distilgpt2, fine-tuning, 4 × 128", lambda: _next_tokens(distilgpt2()), training=True),
    "gpt2-lora": Workload("distilgpt2, LoRA on a frozen base, 4 × 128", _lora, training=True),
    "bert-train": Workload("DistilBERT classification, training, 8 × 128", _classification, training=True),
    "llama-train": Workload("Llama of width 256 with a vocabulary of 32,000, training, 4 × 512", _llama, training=True),
    "minilm": Workload("all-MiniLM-L6-v2, inference, 16 × 64", _embedding),
    "resnet": Workload("ResNet-50, inference, 4 × 224 × 224", _resnet),
    "resnet-train": Workload("ResNet-50, training, 4 × 224 × 224", _resnet_training, training=True),
    "gpt2-generate": Workload("distilgpt2, `generate`, 16 tokens after 8", _generation, generates=True),
    "linears-train": Workload("Linear(1000,1000)-Linear(1000,100), training", _two_linears_training, training=True),
    "blocks-train": Workload("2 blocks of width 256, training, 8 × 128", _blocks_training, training=True),
    "linears": Workload("Linear(1000,1000)-Linear(1000,100), inference", _two_linears),
    "token": Workload("4 blocks of width 512, one token", _one_token),
    "tiny": Workload("Linear(16,16)-ReLU-Linear, inference", _tiny),
}
