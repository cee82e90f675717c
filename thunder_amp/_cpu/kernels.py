"""Low-precision matrix products on the CPU, where torch's own choice of kernel leaves speed unused."""

import functools

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cache import Layout
from thunder_amp._torch import onednn

# Float32 elements in one operand of a block. The temporaries of a block then fit a core's share of the cache.
_BLOCK = 1 << 17
# Below this many multiplications a product's time is all overhead.
LEAST_WORK = 1 << 15
TALL_BLOCK = 2048


@functools.cache
def has_native_products(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies this dtype on this CPU. If not, torch uses loops that are 5 to 70 times slower."""
    return onednn.multiplies(dtype)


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
    out = _buffers.empty((len(a), b.shape[1]), a.dtype)
    _widened_into(out, None if bias is None else bias.expand(out.shape), a, b)
    return out


def widened_mm(a: Tensor, b: Tensor) -> Tensor:
    return widened_addmm(None, a, b)


def widened_bmm(a: Tensor, b: Tensor) -> Tensor:
    out = _buffers.empty((*a.shape[:2], b.shape[2]), a.dtype)
    step = max(_BLOCK // max(a[0].numel(), b[0].numel(), out[0].numel()), 1)
    for start in range(0, len(a), step):
        part = slice(start, start + step)
        out[part] = torch.bmm(a[part].float(), b[part].float())
    return out


def tall_mm(a: Tensor, b: Tensor) -> Tensor:
    """For a transposed `a` of many rows, as in an output layer's gradient. oneDNN would copy all of it first."""
    out = _buffers.empty((len(a), b.shape[1]), a.dtype)
    for rows, part in zip(a.split(TALL_BLOCK), out.split(TALL_BLOCK), strict=True):
        torch.mm(rows, b, out=part)
    return out


def _column_major(weight: Tensor) -> Tensor:
    if weight.t().is_contiguous():
        return weight
    return _buffers.in_huge_pages(weight.new_empty(weight.shape[::-1])).copy_(weight.t()).t()


# A product takes its weight transposed, as nn.Linear does, or as it is, as GPT-2's Conv1D does.
PACKED_FOR_TRANSPOSED = Layout("packed", lambda weight: onednn.pack_matrix(weight), family="transposed")
PACKED_FOR_PLAIN = Layout("transposed and packed", lambda weight: onednn.pack_matrix(weight.t()), family="as it is")
# In these, the elements that one output sums lie side by side.
ROW_MAJOR = Layout("row-major", Tensor.contiguous, family="transposed")
COLUMN_MAJOR = Layout("column-major", _column_major, family="as it is")
