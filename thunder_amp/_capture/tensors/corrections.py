"""Where torch's fake kernels give another dtype than the real ones. A generated kernel would believe them."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._torch.dispatch import OpOverload

aten = torch.ops.aten

_NORMS = {aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm}
_NORMS |= {aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training}


def corrected(operator: OpOverload, args: Sequence[Any], result: Any) -> Any:
    """The fake `result` of an operator, with the dtypes that it really has."""
    packet = operator.overloadpacket
    if packet in _NORMS and args[0].is_cpu and args[0].dtype in (torch.bfloat16, torch.float16):
        # The CPU keeps the statistics in the parameters' dtype, which under autocast is not the input's.
        if any(isinstance(x, torch.Tensor) and x.dtype is torch.float32 for x in args):
            return result[0], *(statistic.float() for statistic in result[1:])
    elif packet is aten.native_group_norm_backward and result[0] is not None:
        return result[0].to(args[1].dtype), *result[1:]
    return result
