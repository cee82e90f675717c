"""Autocast for one device type leaves the tensors of another alone.

It prints:

    CUDA autocast:           eager torch.float32, thunder_amp torch.float32 with 0 casts
    CUDA and CPU autocast:   eager torch.bfloat16, thunder_amp torch.bfloat16 with 2 casts
"""

import thunder
import torch
import torch.nn.functional as F

import thunder_amp

linear = thunder_amp.jit(F.linear)
x, weight = torch.randn(2, 4), torch.randn(3, 4)  # on the CPU


def report(regions):
    dtype = linear(x, weight).dtype
    casts = str(thunder.last_traces(linear)[1]).count("convert_element_type")
    print(f"{regions:24} eager {F.linear(x, weight).dtype}, thunder_amp {dtype} with {casts} casts")


# What torch.autocast("cuda") does. Its constructor would switch itself off on a machine without a GPU.
torch.set_autocast_enabled("cuda", True)
report("CUDA autocast:")
with torch.autocast("cpu", torch.bfloat16):
    report("CUDA and CPU autocast:")
torch.set_autocast_enabled("cuda", False)
