"""Fine-tunes distilgpt2 under bfloat16 autocast, once in eager PyTorch and once through thunder_amp.

    python examples/finetune_gpt2.py [--steps 12] [--length 128]

It runs on the GPU if there is one. The first compiled step includes the compilation, and the next two size the kept
buffers. A CPU without bfloat16 instructions gets short rows, since eager is very slow there.

It prints:

    ... = prims.convert_element_type(t_h_0_attn_c_attn_weight, dtypes.bfloat16) ...
    ┃ step ┃ eager loss ┃ thunder_amp loss ┃ difference ┃ eager s ┃ thunder_amp s ┃
    ...
    │ 1    │ 3.2227     │ 3.2215           │ 0.03%      │ ...
    │ 2    │ 2.8282     │ 2.8254           │ 0.10%      │ ...
    A warm step on ...
"""

import argparse
import statistics
import sys
import time

import thunder
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import thunder_amp

MODEL = "distilbert/distilgpt2"
TEXT = """The lighthouse keeper climbed the stairs at dusk, trimmed the wick and wound the clockwork that turned the
lamp. He wrote the weather in his log: wind from the west, a low swell, rain before morning. Ships passed far out, and
he knew each of them by its lights. At dawn he put out the lamp, polished the lens and went down to sleep. """
ROWS, WARM_UP = 4, 3

console = Console(highlight=False)


def load(device):
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
    model.loss_type = "ForCausalLM"
    return model


def train(model, batches, device, label):
    """Each step's loss and seconds."""
    torch.manual_seed(0)  # both runs draw the same dropout masks
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses, seconds = [], []
    for batch in track(batches, description=f"{label:12}", console=console):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def show_traces(compiled):
    traces = thunder.last_traces(compiled)
    autocast = next(trace for trace in traces if "Autocast" in str(trace.get_provenance()))
    lines = autocast.bound_symbols
    first = next(index for index, line in enumerate(lines) if line.sym.name == "addmm")
    console.rule("The autocast step, around the first matrix product")
    print("\n".join(line.python(indent=0)[0] for line in lines[first - 3 : first + 1]))

    regions = [line for line in traces[-1].bound_symbols if line.sym.is_fusion]
    with_casts = [region for region in regions if "convert_element_type" in str(region) and len(region.subsymbols) > 2]
    console.rule(f"One of the forward's {len(regions)} fused regions")
    if with_casts:
        print(min(with_casts, key=lambda region: len(region.subsymbols)))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    is_quick = device == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    parser.add_argument("--steps", type=int, default=30 if device == "cuda" else 12 if is_quick else 6)
    parser.add_argument("--length", type=int, default=128 if is_quick else 8, help=f"tokens in each of {ROWS} rows")
    arguments = parser.parse_args()
    if arguments.steps < 2 or not 2 <= arguments.length <= 1024:
        parser.error("it needs at least 2 steps, and a length from 2 to 1024")

    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"])
    count = arguments.steps * ROWS * arguments.length
    batches = tokens.repeat(count // len(tokens) + 1)[:count].view(arguments.steps, ROWS, -1).to(device).unbind()

    eager = train(load(device), batches, device, "eager")
    thunder_amp.install()
    compiled = thunder.jit(load(device))
    ours = train(compiled, batches, device, "thunder_amp")

    show_traces(compiled)
    table = Table("step", "eager loss", "thunder_amp loss", "difference", "eager s", "thunder_amp s")
    differences = [abs(b - a) / a for a, b in zip(eager[0], ours[0], strict=True)]
    for step, (a, b, difference, s, t) in enumerate(
        zip(eager[0], ours[0], differences, eager[1], ours[1], strict=True)
    ):
        table.add_row(str(step + 1), f"{a:.4f}", f"{b:.4f}", f"{difference:.2%}", f"{s:.3f}", f"{t:.3f}")
    console.print(table)
    theirs, mine = (statistics.median(seconds[min(WARM_UP, len(seconds) - 1) :]) for _, seconds in (eager, ours))
    console.print(f"A warm step on {device}: eager {theirs:.3f} s, thunder_amp {mine:.3f} s ({theirs / mine:.1f} ×).")
    if not max(differences) <= 0.02:
        sys.exit("The losses differ by more than 2%.")


if __name__ == "__main__":
    main()
