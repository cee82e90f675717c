"""What runs in which dtype, and why? `explain` on Flan-T5's encoder under float16 autocast, with a policy."""

import torch
from transformers import AutoTokenizer, T5EncoderModel

import thunder_amp

MODEL = "google/flan-t5-small"
model = T5EncoderModel.from_pretrained(MODEL)
batch = AutoTokenizer.from_pretrained(MODEL)("translate English to German: How old are you?", return_tensors="pt")

# Without executors=["torch"], which spares this example the compiling of kernels, most lone casts would be fused.
compiled = thunder_amp.jit(model, policy={"*.DenseReluDense.wo": "fp32"}, executors=["torch"])
with torch.autocast("cpu", torch.float16):
    compiled(**batch)

print(thunder_amp.explain(compiled))
