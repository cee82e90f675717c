"""`torch.compile(backend="thunder_amp")`: Dynamo finds the graphs, and each is compiled as a function of ours."""

from thunder_amp._dynamo.graphs import CompiledGraph, backend
from thunder_amp._dynamo.history import compilers_of, last_graphs, options_of

__all__ = ["CompiledGraph", "backend", "compilers_of", "last_graphs", "options_of"]
