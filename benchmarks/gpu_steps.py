"""The contenders and the workloads of benchmarks/gpu.py."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import thunder
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import thunder_amp
from benchmarks.language_models import GPT2, GPT2_124M, Config
from tests.cuda import standin
from tests.cuda.support import Block

Compiler = Callable[[nn.Module], Callable[..., Tensor]]
Step = Callable[[], Tensor]  # its first result is compared with eager's

CONTENDERS: dict[str, Compiler] = {
    "eager": lambda model: model,
    "nvfuser": functools.partial(thunder_amp.jit, executors=["nvfuser"], fullgraph=True),
    "inductor": functools.partial(thunder_amp.jit, executors=["inductor"], fullgraph=True),
    "torch.compile": torch.compile,
    "thunder.jit": thunder.jit,
}
OURS = ("nvfuser", "inductor")


@dataclass(frozen=True)
class Sizes:
    width: int  # of the block
    heads: int
    batch: int
    length: int
    decoder_layers: int
    language_model: Config
    prompt: int
    new_tokens: int


if standin.is_active():  # the host's work does not depend on the size of a tensor
    SMALL_GPT2 = dataclasses.replace(GPT2_124M, layers=4, width=256, hidden=1024, heads=4, key_heads=4)
    SIZES = Sizes(256, 4, 8, 128, 4, SMALL_GPT2, 16, 16)
else:
    SIZES = Sizes(1024, 16, 8, 1024, 4, GPT2_124M, 128, 64)


def autocast() -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16)


def random_tokens(*shape: int) -> Tensor:
    return torch.randint(SIZES.language_model.vocabulary, shape).cuda()


class DecoderLayer(Block):
    """The same block for one new token, which it writes into a static key-value cache."""

    def __init__(self) -> None:
        super().__init__(SIZES.width, SIZES.heads)
        shape = (1, SIZES.heads, SIZES.length, SIZES.width // SIZES.heads)
        self.register_buffer("keys", torch.randn(shape).bfloat16())
        self.register_buffer("values", torch.randn(shape).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.view(1, self.heads, 1, -1) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        self.keys[:, :, -1:].copy_(k)
        self.values[:, :, -1:].copy_(v)
        x = x + self.out(F.scaled_dot_product_attention(q, self.keys, self.values).reshape(x.shape))
        return x + self.mlp(self.norm2(x))


def block_training(compiler: Compiler) -> Step:
    """Forward, backward and a fused AdamW update, so that every weight is stale at the next step."""
    model = Block(SIZES.width, SIZES.heads).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    x = torch.randn(SIZES.batch, SIZES.length, SIZES.width).cuda().requires_grad_()
    grad, fn = torch.randn(x.shape).cuda(), compiler(model)

    def step() -> Tensor:
        with autocast():
            y = fn(x)
        y.backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        gradient, x.grad = x.grad, None
        return gradient

    return step


def block_decoding(compiler: Compiler) -> Step:
    fn = compiler(nn.Sequential(*(DecoderLayer() for _ in range(SIZES.decoder_layers))).cuda())
    x = torch.randn(1, 1, SIZES.width).cuda()

    def step() -> Tensor:
        with torch.no_grad(), autocast():
            return fn(x)

    return step


def gpt2_training(compiler: Compiler) -> Step:
    model = GPT2(SIZES.language_model).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens, labels = (random_tokens(SIZES.batch, SIZES.length) for _ in range(2))
    fn, first_weight = compiler(model), model.layers[0].qkv.weight

    def step() -> Tensor:
        with autocast():
            loss = fn(tokens, labels)
        loss.backward()
        gradient = first_weight.grad  # it has come through every layer
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    return step


class Generation:
    """Greedy decoding with a static cache. Nothing in it waits for the GPU."""

    def __init__(self, compiler: Compiler) -> None:
        model = GPT2(SIZES.language_model).cuda().eval()
        length = SIZES.prompt + 1 + SIZES.new_tokens
        self.fn = functools.partial(compiler(model), cache=model.empty_cache(1, length))
        self.prompt, self.prompt_positions = random_tokens(1, SIZES.prompt), torch.arange(SIZES.prompt).cuda()
        # The prompt's last token is decoded like a new one. So the first step has the same input for all contenders.
        self.last_token = random_tokens(1, 1)
        self.positions = [torch.tensor([position]).cuda() for position in range(SIZES.prompt, length)]

    def __call__(self) -> Tensor:
        # One region, as round `generate`, so that eager casts each weight only once.
        with torch.no_grad(), autocast():
            self.fn(self.prompt, positions=self.prompt_positions)
            first = logits = self.fn(self.last_token, positions=self.positions[0])
            for position in self.positions[1:]:
                logits = self.fn(logits.argmax(-1, keepdim=True), positions=position)
        return first


def gpt2_graph(compiler: Compiler) -> Step:
    """One token, by the replay of a CUDA graph."""
    generation = Generation(compiler)
    token, position = torch.zeros_like(generation.last_token), generation.positions[0]

    def decode() -> Tensor:
        with torch.no_grad(), autocast():
            return generation.fn(token, positions=position)

    # Compiling and tuning wait for the GPU, which a capture forbids. So they come first, on the capture's own stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        generation()
        decode()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        logits = decode()

    def step() -> Tensor:
        # Another token than was captured: a kernel that the graph lacks shows in the error.
        # This also keeps `generation` alive, whose weights and cache the graph reads without holding them.
        token.copy_(generation.last_token)
        graph.replay()
        return logits

    return step


WORKLOADS: dict[str, Callable[[Compiler], Step]] = {
    "block-train": block_training,
    "block-decode": block_decoding,
    "gpt2-train": gpt2_training,
    "gpt2-generate": Generation,
    "gpt2-graph": gpt2_graph,
}


class _Unfusible(TorchDispatchMode):
    """Notes the calls that every contender leaves to torch: products, attention and writes into the cache."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm", "copy_", "index_copy_") or name.startswith("_scaled_dot_product"):
            quickest = getattr(torch, name, None) or getattr(Tensor, name)
            self.calls.append(functools.partial(quickest, *args, **kwargs or {}))
        return op(*args, **kwargs or {})


def floor_of(step: Step) -> Callable[[], None]:
    """Those calls of an inference step alone, on operands that are ready: no view, cast, norm, guard or region."""
    with _Unfusible() as noted:
        step()

    def floor() -> None:
        with torch.no_grad():
            for call in noted.calls:
                call()

    return floor
