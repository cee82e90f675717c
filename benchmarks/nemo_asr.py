"""A NeMo Conformer-CTC's training step on clips of changing length, beside eager autocast and torch.compile.

    python benchmarks/nemo_asr.py [--layers 4] [--width 176] [--batch 4] [--rounds 3]

It needs nemo-toolkit[asr] 3.0.0. The encoder and the decoder are compiled, as ThunderAMP() does. A step is the
preprocessor, the forward, the loss, the backward and AdamW. The contenders take turns on each batch, in one run.

In torch 2.13 Inductor fails on the whole encoder once the length changes, and compiles a convolution's backward anew
for each length. So torch.compile gets the layers one by one, without their convolutions.
`--peers compile_whole` gives it all.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

import thunder_amp

LABELS = list(" abcdefghijklmnopqrstuvwxyz'")
SAMPLE_RATE, LETTERS_A_SECOND, CLIPS = 16000, 8, 8

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def compile_layers(module: Any) -> Any:
    for layer in getattr(module, "layers", ()):
        for part in layer.modules():
            if isinstance(part, torch.nn.Conv1d):
                part.forward = torch.compiler.disable(part.forward)  # type: ignore[method-assign]
        layer.compile()
    return module


PEERS: dict[str, Callable[[Any], Any]] = {"compile_layers": compile_layers, "compile_whole": torch.compile}
COMPILERS: dict[str, Callable[[Any], Any]] = {"eager": lambda module: module, **PEERS, "thunder_amp": thunder_amp.jit}


def conformer(layers: int, width: int) -> EncDecCTCModel:
    """By default, a quarter of the layers of NeMo's Conformer-CTC Small."""
    modules = "nemo.collections.asr.modules"
    config = {
        "sample_rate": SAMPLE_RATE,
        "labels": LABELS,
        "preprocessor": {"_target_": f"{modules}.AudioToMelSpectrogramPreprocessor", "features": 80, "pad_to": 0},
        "encoder": {"_target_": f"{modules}.ConformerEncoder", "feat_in": 80, "n_layers": layers, "d_model": width},
        "decoder": {
            "_target_": f"{modules}.ConvASRDecoder",
            "feat_in": width,
            "num_classes": len(LABELS),
            "vocabulary": LABELS,
        },
    }
    torch.manual_seed(0)
    return EncDecCTCModel(OmegaConf.create(config)).train()


def make_batch(size: int, samples: int) -> Batch:
    lengths = torch.linspace(samples, 0.7 * samples, size).long()
    letters = lengths * LETTERS_A_SECOND // SAMPLE_RATE
    return torch.randn(size, samples), lengths, torch.randint(len(LABELS), (size, int(letters[0]))), letters


def make_step(model: EncDecCTCModel, compiler: Callable[[Any], Any]) -> Callable[[Batch], float]:
    model.encoder, model.decoder = compiler(model.encoder), compiler(model.decoder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(batch: Batch) -> float:
        audio, lengths, text, letters = batch
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16):
            log_probs, frames, _ = model(input_signal=audio, input_signal_length=lengths)
            loss = model.loss(log_probs=log_probs, targets=text, input_lengths=frames, target_lengths=letters)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 4, "width": 176, "batch": 4, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["compile_layers"], help="besides eager")
    arguments = parser.parse_args()
    generator = random.Random(0)

    def new_clips() -> list[Batch]:
        return [
            make_batch(arguments.batch, generator.randrange(2 * SAMPLE_RATE, 6 * SAMPLE_RATE)) for _ in range(CLIPS)
        ]

    steps, first_clips = {}, new_clips()
    for name in ("eager", *arguments.peers, "thunder_amp"):
        step = make_step(conformer(arguments.layers, arguments.width), COMPILERS[name])
        try:
            print(f"{name}: the first {CLIPS} steps take {sum(map(step, first_clips)):.1f} s", flush=True)
            steps[name] = step
        except Exception as error:
            if name not in PEERS:
                raise
            print(f"{name} fails: {type(error).__name__}: {str(error).strip().splitlines()[0]}")

    # Every batch has a length of its own, as in training. The median leaves out a late compilation.
    clips = [batch for _ in range(arguments.rounds) for batch in new_clips()]
    times = [{name: step(batch) for name, step in steps.items()} for batch in clips]
    peers = [name for name in steps if name != "thunder_amp"]
    faster = min(peers, key=lambda name: statistics.median(row[name] / row["eager"] for row in times))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; median of {len(times)} steps")
    for name in steps:
        milliseconds = 1e3 * statistics.median(row[name] for row in times)
        ratio = statistics.median(row[faster] / row[name] for row in times)
        print(f"{name:14} {milliseconds:8.1f} ms   {ratio:.2f} times as fast as {faster}")


if __name__ == "__main__":
    main()
