"""Low-precision matrix products on the CPU, where torch's own choice of kernel leaves speed unused."""

import functools

import torch
from torch import Tensor

from thunder_amp._cache import Layout

# Float32 elements in one operand of a block. The temporaries of a block then fit a core's share of the cache.
_BLOCK = 1 << 17
# Below this many multiplications a product's time is all overhead.
LEAST_WORK = 1 << 15


@functools.cache
def has_native_products(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies this dtype on this CPU. If not, torch uses loops that are 5 to 70 times slower."""
    if not torch.backends.mkldnn.is_available():
        return False
    ops = torch.ops.mkldnn
    return bool(ops._is_mkldnn_bf16_supported() if dtype is torch.bfloat16 else ops._is_mkldnn_fp16_supported())


def _widened_into(out: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> None:
    (rows, inner), columns = a.shape, b.shape[1]
    if rows * columns > _BLOCK or (max(rows, columns) * inner > _BLOCK and max(rows, columns) >= inner):
        half = max(rows, columns) // 2
        for part in (slice(half), slice(half, None)):
            if rows > columns:
                _widened_into(out[part], None if bias is None else bias[part], a[part], b)
            else:
                _widened_into(out[:, part], None if bias is None else bias[:, part], a, b[:, part])
        return
    step = max(_BLOCK // max(rows, columns), 1)
    total = None if bias is None else bias.float()
    for start in range(0, inner, step):
        left, right = a[:, start : start + step].float(), b[start : start + step].float()
        total = left @ right if total is None else total.addmm_(left, right)
    out.copy_(total)  # type: ignore[arg-type]


def widened_addmm(bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """The low-precision product by float32 BLAS: the same operands, summed in float32 and rounded once, as in eager."""
    if a.numel() <= _BLOCK and b.numel() <= _BLOCK and len(a) * b.shape[1] <= _BLOCK:
        left, right = a.float(), b.float()
        return (left @ right if bias is None else torch.addmm(bias.float(), left, right)).to(a.dtype)
    out = a.new_empty(len(a), b.shape[1])
    _widened_into(out, None if bias is None else bias.expand(out.shape), a, b)
    return out


def widened_mm(a: Tensor, b: Tensor) -> Tensor:
    return widened_addmm(None, a, b)


def widened_bmm(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(*a.shape[:2], b.shape[2])
    step = max(_BLOCK // max(a[0].numel(), b[0].numel(), out[0].numel()), 1)
    for start in range(0, len(a), step):
        part = slice(start, start + step)
        out[part] = torch.bmm(a[part].float(), b[part].float())
    return out


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`weight` is the cache's copy: plain when it is new, and packed once it has been reused."""
    if weight.is_mkldnn:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return result
    return torch.nn.functional.linear(x, weight if transposed else weight.t(), bias)


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return packed


# By whether the product takes the weight transposed, as nn.Linear does, or as it is, as GPT-2's Conv1D does.
PACKED = {True: Layout("packed", _pack), False: Layout("transposed and packed", lambda weight: _pack(weight.t()))}
# The elements that one output sums lie side by side.
COLUMN_MAJOR = Layout("column-major", lambda weight: weight.t().contiguous().t())
