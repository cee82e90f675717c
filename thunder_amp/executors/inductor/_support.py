"""Which ops Inductor computes as eager does."""

from typing import Any

import torch

from thunder_amp._cpu.kernels import LEAST_WORK, has_native_products
from thunder_amp._fusion.fusible import FUSIBLE, PRODUCTS
from thunder_amp._ir import leaves
from thunder_amp._torch.dispatch import OpOverload

aten = torch.ops.aten

# Eager raises when these divide an integer by zero; a kernel would crash.
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
_LAYER_NORM = {aten.native_layer_norm, aten.native_layer_norm_backward}
_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}

_MOST_ROWS = 4


def _is_faster_generated(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A few rows times a weight, as in decoding. A plain loop reads a large one as fast as memory gives it, and is
    done with a small one before a library call has begun."""
    if a.device.type != "cpu" or a.dtype not in (torch.bfloat16, torch.float16):
        return False
    is_small = len(a) * b.numel() < LEAST_WORK
    return len(a) <= _MOST_ROWS and b.stride(0) == 1 and (is_small or not has_native_products(a.dtype))


def supports(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    from torch._inductor import decomposition, lowering

    dtypes = {x.dtype for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
    named = {x for x in leaves((args, kwargs)) if isinstance(x, torch.dtype)}
    if not (dtypes | named) <= _DTYPES or op is aten.view.dtype or any(isinstance(x, complex) for x in leaves(args)):
        return False
    if op.overloadpacket in _DIVISIONS and not any(dtype.is_floating_point for dtype in dtypes):
        return False
    if op.overloadpacket in _LAYER_NORM and args[0].is_cpu and len(dtypes) > 1:
        return False  # the decomposition rounds the statistics to the input's dtype, and torch's kernel does not
    if op in PRODUCTS:
        return not kwargs and len(dtypes) == 1 and _is_faster_generated(*args[-2:])
    if op.overloadpacket in FUSIBLE:
        return True
    generated = op in decomposition.select_decomp_table() or (op in lowering.lowerings and op not in lowering.fallbacks)
    return torch.Tag.pointwise in op.tags and generated
