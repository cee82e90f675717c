"""Where did the NaN come from? Flan-T5 was trained in bfloat16, and its encoder overflows float16.

python examples/find_overflow_t5.py [ranges.png]

It prints:

    NaN in eager's output: True
    Overflow: linear in encoder.block.6.layer.1.DenseReluDense.wo makes -inf in fp16. In float32 it does not.
      line:      .../transformers/models/t5/modeling_t5.py:123
      operator:  aten.mm.default
      values:    largest input 2828, largest result in float32 68432, largest fp16 65504
    This policy ends it (tried eagerly and compiled):
      thunder_amp.Policy({'encoder.block.*.layer.1.DenseReluDense.wo': torch.float32})
"""

import sys

import torch
from transformers import AutoTokenizer, T5EncoderModel

import thunder_amp

MODEL = "google/flan-t5-small"
model = T5EncoderModel.from_pretrained(MODEL)
batch = AutoTokenizer.from_pretrained(MODEL)("translate English to German: How old are you?", return_tensors="pt")

with torch.autocast("cpu", torch.float16), torch.no_grad():
    print("NaN in eager's output:", model(**batch).last_hidden_state.isnan().any().item())
    report = thunder_amp.find_overflow(model, **batch)

print(report)
if len(sys.argv) > 1:
    report.plot(sys.argv[1])
sys.exit(report.policy is None)
