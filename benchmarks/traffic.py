"""The bytes that kernels read and write in a training step of GPT-2 and Llama, on a GPU or under the stand-in.

    python -m tests.cuda.standin --skip-nvrtc -m benchmarks.traffic

tests/cuda/traffic.py has the method, which is the same for every contender. A step is the forward and the backward
under bfloat16 autocast, with every weight stale, so the casts of the weights and of their gradients are in "other".
Matrix products and fused attention have columns of their own. The optimizer is left out.
"""

import argparse
import dataclasses
import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import thunder_amp
from benchmarks.language_models import GPT2, GPT2_124M, LLAMA_1B, Llama
from tests.cuda import traffic

MODELS = {"gpt2": (GPT2, GPT2_124M), "llama": (Llama, LLAMA_1B)}
CONTENDERS: dict[str, Callable[[nn.Module], Any]] = {
    "eager": lambda model: model,
    "torch.compile": torch.compile,
    "nvfuser": lambda model: thunder_amp.jit(model, executors=["nvfuser"], fullgraph=True),
    "inductor": lambda model: thunder_amp.jit(model, executors=["inductor"], fullgraph=True),
}


def kernels_of_a_step(contender: str, model: nn.Module, tokens: Tensor) -> list[traffic.Kernel]:
    fn, labels = CONTENDERS[contender](model), tokens.clone()

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = fn(tokens, labels)
        loss.backward()
        model.zero_grad()
        thunder_amp.clear_cache()

    return traffic.count(step)


def print_by_name(kernels: list[traffic.Kernel]) -> None:
    for kernel, times in sorted(Counter(kernels).items(), key=lambda item: -item[0].bytes * item[1]):
        if kernel.kind == "other" and kernel.bytes * times >= 2**20:
            print(f"{kernel.bytes * times / 2**20:12.0f} MiB = {times:3} x {kernel.bytes / 2**20:7.1f}  {kernel.name}")


def main() -> None:
    missing = {name for name, reason in thunder_amp.executors.available("cuda").items() if reason}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=[x for x in CONTENDERS if x not in missing]
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--kernels", action="store_true", help='list the kernels in "other"')
    options = parser.parse_args()

    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}, in MiB")
    print(f"{'model':8}{'contender':16}{'other':>10}{'attention':>10}{'products':>10}")
    for name in options.models:
        kind, config = MODELS[name]
        with torch.device("cuda"):
            model = kind(dataclasses.replace(config, layers=options.layers or config.layers))
        tokens = torch.randint(config.vocabulary, (options.batch, config.positions)).cuda()
        for contender in options.contenders:
            kernels = kernels_of_a_step(contender, model, tokens)
            columns = (traffic.total(kernels, kind) / 2**20 for kind in ("other", "attention", "product"))
            print(f"{name:8}{contender:16}", *(f"{x:10.0f}" for x in columns), sep="", flush=True)
            if options.kernels:
                print_by_name(kernels)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
