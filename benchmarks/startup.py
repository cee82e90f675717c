"""Time to the first result beside torch.compile's. Every figure comes from a fresh process.

    python benchmarks/startup.py [distilgpt2] [layers]

distilgpt2: the first forward and backward, with an empty kernel cache and then with the cache that this left.
layers: the same for a narrow GPT-2 of 6 and of 60 layers, with an empty cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

CONTENDERS = ("torch.compile", "thunder_amp.jit", 'backend="thunder_amp"')


def first_step(contender: str, layers: int) -> float:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    from workloads import NextToken, distilgpt2

    import thunder_amp

    narrow = GPT2Config(n_layer=layers, n_embd=64, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
    model = NextToken(GPT2LMHeadModel(narrow) if layers else distilgpt2()).train()
    if contender == "thunder_amp.jit":
        compiled = thunder_amp.jit(model)
    else:
        compiled = torch.compile(model, backend="inductor" if contender == "torch.compile" else "thunder_amp")
    # Few tokens, so that the step itself is a small part of the time even where bfloat16 products are slow.
    tokens = torch.randint(100, (1, 6))
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16):
        loss = compiled(tokens)
    loss.backward()
    return time.perf_counter() - start


def in_fresh_process(contender: str, layers: int, cache: str) -> float:
    # Inductor keeps its precompiled headers under the temporary folder, whatever its cache folder is.
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    command = [sys.executable, __file__, "--child", contender, str(layers)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["distilgpt2", "layers"])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"distilgpt2", "layers"}:
        parser.error(f"no part {', '.join(sorted(unknown))}")
    if arguments.child:
        print(first_step(arguments.child[0], int(arguments.child[1])))
        return
    if "distilgpt2" in arguments.parts:
        print("| distilgpt2 | empty cache, s | of torch.compile's | second process, s |\n|---|--:|--:|--:|")
        cold = {}
        for contender in CONTENDERS:
            with tempfile.TemporaryDirectory() as cache:
                cold[contender], warm = (in_fresh_process(contender, 0, cache) for _ in range(2))
            ratio = cold[contender] / cold["torch.compile"]
            print(f"| `{contender}` | {cold[contender]:.0f} | {ratio:.2f} | {warm:.0f} |", flush=True)
    if "layers" in arguments.parts:
        seconds = []
        for layers in (6, 60):
            with tempfile.TemporaryDirectory() as cache:
                seconds.append(in_fresh_process("thunder_amp.jit", layers, cache))
        print(f"6 layers: {seconds[0]:.0f} s; 60 layers: {seconds[1]:.0f} s, {seconds[1] / seconds[0]:.1f} times that")


if __name__ == "__main__":
    main()
