"""Where did the NaN come from? Flan-T5 was trained in bfloat16, and its encoder overflows float16.

python examples/find_overflow_t5.py [ranges.png]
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
