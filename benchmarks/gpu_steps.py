"""One contender's figures for benchmarks/gpu.py, as JSON in a file: python -m benchmarks.gpu_steps CONTENDER FILE"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import thunder
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import thunder_amp
from tests.cuda import launches, standin
from tests.cuda.support import Block

Compiler = Callable[[nn.Module], Callable[..., Tensor]]
Step = Callable[[], Tensor]

CONTENDERS: dict[str, Compiler] = {
    "eager": lambda model: model,
    "thunder_amp (nvfuser)": lambda model: thunder_amp.jit(model, executors=["nvfuser"]),
    "thunder_amp (inductor)": lambda model: thunder_amp.jit(model, executors=["inductor"]),
    "torch.compile": torch.compile,
    "stock Thunder": thunder.jit,
}


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    batch: int
    length: int
    decoder_layers: int


SIZES = Sizes(256, 4, 8, 128, 1) if standin.is_active() else Sizes(1024, 16, 8, 1024, 4)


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


def training_step(compiler: Compiler) -> Step:
    """Forward, backward and a fused AdamW update, so that every weight is stale at the next step."""
    model = Block(SIZES.width, SIZES.heads).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    x = torch.randn(SIZES.batch, SIZES.length, SIZES.width).cuda().requires_grad_()
    grad, fn = torch.randn(x.shape).cuda(), compiler(model)

    def step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            y = fn(x)
        y.backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        x.grad = None
        return y.detach()

    return step


def decode_step(compiler: Compiler) -> Step:
    fn = compiler(nn.Sequential(*(DecoderLayer() for _ in range(SIZES.decoder_layers))).cuda())
    x = torch.randn(1, 1, SIZES.width).cuda()

    def step() -> Tensor:
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            return fn(x)

    return step


def milliseconds(step: Step, clock: Callable[[], float], rounds: int = 10, steps: int = 20) -> float:
    """The median over rounds of the time of one step."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = clock()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((clock() - start) * 1000 / steps)
    return statistics.median(times)


def measure(workload: Callable[[Compiler], Step], compiler: Compiler) -> dict[str, Any]:
    torch.manual_seed(0)
    expected = workload(CONTENDERS["eager"])().cpu()
    gc.collect()
    torch.manual_seed(0)
    step = workload(compiler)
    start = time.perf_counter()
    first = step().cpu()
    first_seconds = time.perf_counter() - start
    for _ in range(3):
        step()
    torch.cuda.reset_peak_memory_stats()
    counted = launches.count(step)
    figures = {
        "kernels": counted.others,
        "gemms": counted.gemms,
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
    }
    if standin.is_active():  # no kernel runs there, so all that takes time is the host's work of issuing the step
        figures["host_ms"] = milliseconds(step, time.process_time)
    else:
        figures["ms"], figures["first_call_s"] = milliseconds(step, time.perf_counter), first_seconds
        figures["error_vs_eager"] = ((first - expected).norm() / expected.norm()).item()
    return figures


def main(contender: str, file: str) -> None:
    results: dict[str, Any] = {}
    for name, workload in (("train", training_step), ("decode", decode_step)):
        try:
            results[name] = measure(workload, CONTENDERS[contender])
        except Exception as error:  # the other workload may still run
            results[name] = {"failed": f"{type(error).__name__}: {error}"[:500]}
        Path(file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
