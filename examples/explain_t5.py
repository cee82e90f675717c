"""What runs in which dtype, and why? `explain` on Flan-T5's encoder under float16 autocast, with a policy.

It prints:

    T5EncoderModel: 294 floating-point calls (158 in fp32, 136 in fp16)
    Casts in the forward: 48 cached (29.4 MB), 56 fused (890 kB), ...
    Wasted casts: none. Compilations: 1.

    Calls in the forward
      call    times  in → out     rule            casts               line
    encoder.block.*.layer.0.SelfAttention.q
      linear      8  fp32 → fp16  torch's policy  8 cached (3.15 MB)  modeling_t5.py:306
    ...
    encoder.block.*.layer.1.DenseReluDense.wo
      linear      8  fp32 → fp32  override ...
"""

import torch
from transformers import AutoTokenizer, T5EncoderModel

import thunder_amp

MODEL = "google/flan-t5-small"
model = T5EncoderModel.from_pretrained(MODEL)
batch = AutoTokenizer.from_pretrained(MODEL)("translate English to German: How old are you?", return_tensors="pt")

compiled = thunder_amp.jit(model, policy={"*.DenseReluDense.wo": "fp32"})
with torch.autocast("cpu", torch.float16):
    compiled(**batch)

print(thunder_amp.explain(compiled))
