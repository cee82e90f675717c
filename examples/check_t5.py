"""Can I trust it on my model? `check` compares T5's compiled encoder with eager: outputs and every gradient."""

import sys

import torch
from transformers import AutoTokenizer, T5EncoderModel

import thunder_amp

MODEL = "google-t5/t5-small"
model = T5EncoderModel.from_pretrained(MODEL)
batch = AutoTokenizer.from_pretrained(MODEL)("translate English to German: How old are you?", return_tensors="pt")

# Check the model as you will run it. Here executors=["torch"] spares the example the compiling of kernels.
compiled = thunder_amp.jit(model, executors=["torch"])
with torch.autocast("cpu", torch.float16):
    verdict = thunder_amp.check(compiled, **batch)

print(verdict)
sys.exit(not verdict.ok)
