"""A trace runs with grad mode off. The few kernels that ask for it, to keep something for their backward, get it on."""

from typing import Any

import torch

from thunder_amp._ir import Op, map_leaves, replaced
from thunder_amp._torch.dispatch import OpOverload, no_autograd
from thunder_amp._transforms.passes import Context, Pair

# Torch cannot be asked for these. Other kernels that need it are told by an argument, which tracing has filled in.
_READ_GRAD_MODE = (torch.ops.aten.mkldnn_rnn_layer.default, torch.ops.aten._sparse_mm_reduce_impl.default)


def with_grad_mode(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A kernel may also ask whether an input requires a gradient. Autograd itself sees nothing of the call."""

    def as_leaf(x: Any) -> Any:
        return x.detach().requires_grad_(x.is_floating_point()) if isinstance(x, torch.Tensor) else x

    args, kwargs = map_leaves(as_leaf, (args, kwargs))
    with torch.enable_grad(), no_autograd():
        return operator(*args, **kwargs)


def restore_grad_mode(pair: Pair, context: Context) -> Pair:
    """Needs simplified traces. A checkpoint repeats its forward in the backward, so that may have such a kernel too."""
    if pair.backward is None or not any(op.target in _READ_GRAD_MODE for op in pair.forward.ops):
        return pair
    traces = []
    for trace in (pair.forward, pair.backward):
        changed = {
            op: [Op.call(with_grad_mode, (op.target, *op.args), op.output, op.kwargs, site=op.site)]
            for op in trace.ops
            if op.target in _READ_GRAD_MODE
        }
        traces.append(trace.derive("Grad mode for kernels that read it", replaced(trace, changed)))
    return Pair(*traces)
