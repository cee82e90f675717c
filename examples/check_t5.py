"""Can I trust it on my model? `check` compares T5's compiled encoder with eager: outputs and every gradient.

It prints:

    OK: the compiled model matches eager.
    Compared 1 output, 51 gradients; none differ. Autocast: cpu torch.float16; cache on.

    Closest to their limits
      value                        dtype  compiled    eager  allowed  verdict
      ...
    The numbers are relative distances from a float32 run. All values are in .comparisons.
"""

import sys

import torch
from transformers import AutoTokenizer, T5EncoderModel

import thunder_amp

MODEL = "google-t5/t5-small"
model = T5EncoderModel.from_pretrained(MODEL)
batch = AutoTokenizer.from_pretrained(MODEL)("translate English to German: How old are you?", return_tensors="pt")

compiled = thunder_amp.jit(model)
with torch.autocast("cpu", torch.float16):
    verdict = thunder_amp.check(compiled, **batch)

print(verdict)
sys.exit(not verdict.ok)
