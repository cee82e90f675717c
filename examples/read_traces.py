"""Reading `last_traces`: one trace for each step from the captured calls to the code that runs.

It prints:

    0 # Constructed by Capture
    1 # Constructed by Autocast (cpu torch.bfloat16; cache on)
    2 # Constructed by Lowering to ATen ops
    3 # Constructed by Weight cache
    4 # Constructed by Fusion (Inductor)
    5 # Constructed by Delete Last Used
    ...
    === The forward as it runs: ...
"""

import thunder
import torch
from torch import nn

import thunder_amp

model = thunder_amp.jit(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4)))
with torch.autocast("cpu", torch.bfloat16):
    model(torch.randn(2, 8)).sum().backward()

traces = thunder.last_traces(model)
for index, trace in enumerate(traces):
    print(index, trace.get_provenance())

print("\n=== The autocast step: each cast with its reason. (Indented comments, hidden here, hold a call's ATen ops.)")
print(traces[1].python(print_depth=1))
print("\n=== The forward as it runs: the weights' casts come from the cache, and the other one is fused.")
print(traces[-1])
print("\n=== The backward as it runs: each gradient returns to float32.")
print(thunder.last_backward_traces(model)[-1].python(print_depth=1))
