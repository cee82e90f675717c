"""Rounds the operands of a 16-bit pointwise op as eager's kernel does when it reads them.

A decomposition takes each straight to float32. Then `x == 0.1` would never hold in bfloat16, nor would `x == -1e4`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunder_amp._unobserved import plain_tensors
from thunder_amp.executors.nvfuser._sizes import is_symbolic

aten = torch.ops.aten

_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
# The other ops, such as `mul` and `add`, keep a number in float32.
_ROUNDING_NUMBERS = _COMPARISONS | {aten.fmod, aten.pow, aten.hardshrink, aten.hardshrink_backward}


class WithRoundedOperands(torch.fx.Interpreter):
    """Only the graph's own ops are changed. Those that they decompose into stand for the inside of a kernel."""

    def run_node(self, node: torch.fx.Node) -> Any:
        op: Any = node.target
        if torch.Tag.pointwise not in getattr(op, "tags", ()) or not isinstance(result := node.meta["val"], Tensor):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        dtype = torch.result_type(*args) if op.overloadpacket in _COMPARISONS else result.dtype
        if dtype not in (torch.float16, torch.bfloat16):
            return op(*args, **kwargs)
        operands = [x.to(dtype) if isinstance(x, Tensor) and x.dtype is not torch.bool else x for x in args]
        if op.overloadpacket in _ROUNDING_NUMBERS:
            operands = [x if isinstance(x, Tensor) else _rounded(x, dtype, result.device) for x in operands]
            op = op.overloadpacket if any(map(is_symbolic, args)) else op  # that number has become a tensor
        return op(*operands, **kwargs)


def _rounded(number: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if is_symbolic(number):
        return torch.scalar_tensor(number, dtype=torch.float32, device=device).to(dtype)
    with plain_tensors():
        rounded = torch.tensor(float(number), dtype=torch.float32, device="cpu").to(dtype).item()
    return number if rounded == number else rounded
