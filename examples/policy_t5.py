"""Keep just this in float32: one key of a Policy lets Flan-T5's encoder run under float16 autocast.

It prints:

    eager            relative error against float32: nan
    with the policy  relative error against float32: 7.8e-04
"""

import sys

import torch
from transformers import AutoTokenizer, T5EncoderModel

import thunder_amp

MODEL = "google/flan-t5-small"
model = T5EncoderModel.from_pretrained(MODEL)
batch = AutoTokenizer.from_pretrained(MODEL)("translate English to German: How old are you?", return_tensors="pt")

policy = thunder_amp.Policy({"*.DenseReluDense.wo": torch.float32})
compiled = thunder_amp.jit(model, policy=policy)

with torch.no_grad():
    exact = model(**batch).last_hidden_state
    with torch.autocast("cpu", torch.float16):
        results = {"eager": model(**batch).last_hidden_state, "with the policy": compiled(**batch).last_hidden_state}

for name, result in results.items():
    print(f"{name:16} relative error against float32: {(result - exact).norm() / exact.norm():.1e}")
sys.exit(not results["with the policy"].isfinite().all())
