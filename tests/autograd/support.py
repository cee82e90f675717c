"""Small models, the torch.compile backend without kernels, and a count of the matrix products that run."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def dynamo(fn):
    torch.compiler.reset()
    return torch.compile(fn, backend="thunder_amp", fullgraph=True, options={"executors": ["torch"]})


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def large_layers(count=8, width=512):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.overloadpacket in (aten.mm, aten.addmm, aten.bmm)
        return operator(*args, **(kwargs or {}))
