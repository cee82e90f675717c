"""Recording a function of fake tensors as an FX graph, without disturbing other threads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor


def record_graph(
    fn: Callable[..., Sequence[torch.Tensor]],
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> torch.fx.GraphModule:
    """What `make_fx(fn, decompositions)(*inputs)` gives. The inputs' fake mode must be active.

    `make_fx` itself patches `nn.Module` for the whole process while it works, and sets a flag that makes every
    `torch.compile`d function raise, whichever thread calls it.
    """
    tracer = proxy_tensor.PythonKeyTracer()
    tracer.root, tracer.graph, tracer.tensor_attrs = torch.nn.Module(), torch.fx.Graph(), {}
    placeholders = [tracer.create_proxy("placeholder", f"arg{index}", (), {}) for index in range(len(inputs))]
    proxy_tensor.track_tensor_tree(list(inputs), placeholders, constant=None, tracer=tracer)
    with proxy_tensor.ProxyTorchDispatchMode(tracer, "real"), proxy_tensor.decompose(decompositions):
        results = fn(*inputs)
    tracer.graph.output(tuple(proxy_tensor.get_proxy_slot(result, tracer).proxy.node for result in results))
    tracer.graph.eliminate_dead_code()
    return torch.fx.GraphModule(tracer.root, tracer.graph)
