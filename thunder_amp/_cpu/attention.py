"""Attention without dropout on a CPU with AVX-512, where torch's kernel reaches a tenth of the products' speed."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa, native
from thunder_amp._ir import Flow, Op, Trace, Value
from thunder_amp._torch import onednn
from thunder_amp._torch.plain import are_plain
from thunder_amp._transforms import Context

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_DEFAULTS = (0.0, False)  # of `dropout_p` and `is_causal`
_LANES = 16
_LEAST_SCORES = 64  # for each head; below that, the call itself is most of the time
# attention.cpp's `Problem`: nine numbers, and then an address and three strides for each of ten tensors.
_PROBLEM = struct.Struct(f"{9 + 10 * 4}q")
_ABSENT = (0, 0, 0, 0)

Strides = Sequence[int]


def _declare(library: ctypes.CDLL) -> bool:
    kernel = library.attention
    kernel.argtypes, kernel.restype = (ctypes.c_char_p, ctypes.c_float, ctypes.c_void_p), ctypes.c_int64
    return True


_library = native.Library("attention", isa.FLAGS, _declare)


def _can_run(tensors: Sequence[Tensor], mask: Tensor | None) -> bool:
    """`tensors` begins with the queries and the keys."""
    batches, key_heads = tensors[1].shape[:2]
    read = tensors if mask is None else (*tensors, mask)
    is_empty = tensors[0].numel() == 0 or tensors[1].numel() == 0
    if is_empty or not are_plain(read) or any(x.stride(-1) != 1 for x in read):
        return False
    # A head is the unit of work. With too few, torch's kernel keeps more cores busy.
    return 4 * batches * key_heads >= torch.get_num_threads() and _library() is not None


def _run(tensors: Sequence[Tensor | None], is_causal: bool, scale: float | None) -> None:
    """`tensors` are in the order of the kernel's `Problem`."""
    q, k, v, mask, *rest = tensors
    library = _library()
    assert library is not None and q is not None and k is not None
    kernel = library.attention
    batches, heads, queries, features = q.shape
    _, key_heads, keys, _ = k.shape
    mask_is_float = mask is not None and mask.dtype is torch.float32
    threads = min(torch.get_num_threads(), batches * key_heads)
    numbers = [batches, heads, key_heads, queries, keys, features, is_causal, mask_is_float, threads]
    for x in (q, k, v, None if mask is None else mask.expand(batches, heads, queries, keys), *rest):
        numbers += _ABSENT if x is None else (x.data_ptr(), *x.stride()[:3])
    problem, scale = _PROBLEM.pack(*numbers), features**-0.5 if scale is None else scale
    scratch = native.scratch(kernel(problem, scale, None))
    kernel(problem, scale, scratch.data_ptr())


@_library.needed_by
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    strides: Sequence[Strides],
) -> tuple[Tensor, Tensor | None]:
    """The result, and the log-sum of each row's exponentials if `strides` has an entry for that too."""
    if q.size(2) * k.size(2) < _LEAST_SCORES or not _can_run((q, k, v), mask):
        results: tuple[Tensor, Tensor] = onednn.flash_attention(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)
        return results
    out = _buffers.empty_strided(q.shape, strides[0], q.dtype)
    log_sum = _buffers.empty_strided(q.shape[:3], strides[1], torch.float32) if len(strides) > 1 else None
    _run((q, k, v, mask, out, log_sum, None, None, None, None), is_causal, scale)
    return out, log_sum


@_library.needed_by
def attention_backward(
    grad: Tensor,
    saved: Sequence[Tensor],
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    strides: Sequence[Strides],
) -> Sequence[Tensor]:
    q, k, v, out, log_sum = saved
    grad = grad if grad.stride(-1) == 1 else grad.contiguous()
    if not (_can_run((q, k, v, out, grad), mask) and are_plain((log_sum,))):
        results: Sequence[Tensor] = _BACKWARD(grad, *saved, 0.0, is_causal, attn_mask=mask, scale=scale)
        return results
    grads = [_buffers.empty_strided(x.shape, layout, x.dtype) for x, layout in zip((q, k, v), strides, strict=True)]
    _run((q, k, v, mask, out, log_sum, grad, *grads), is_causal, scale)
    return grads


def _suits(op: Op, q: Value, k: Value, v: Value) -> bool:
    batches, heads, _, features = q.meta.shape
    if any(x.meta.dtype is not torch.bfloat16 for x in (q, k, v)) or k.meta.shape != v.meta.shape:
        return False
    if not all(type(size) is int for size in (heads, features, k.meta.shape[1])):
        return False
    if features % _LANES or (k.meta.shape[0], k.meta.shape[3]) != (batches, features) or heads % k.meta.shape[1]:
        return False
    if not k.meta.numbers and not q.meta.numbers and q.meta.example_shape[2] * k.meta.example_shape[2] < _LEAST_SCORES:
        return False
    mask = op.kwargs.get("attn_mask")
    if mask is not None:
        covers_each_key = mask.meta.shape[-1] == k.meta.shape[2]
        if not covers_each_key or mask.meta.dtype not in (torch.bfloat16, torch.float32):
            return False
    # The kernel writes a result's features side by side. The log-sums have three dimensions, and any strides.
    return all(x.meta.strides[-1] == 1 for x in op.outputs if isinstance(x, Value) and len(x.meta.shape) == 4)


def choose_attention(trace: Trace, context: Context) -> Trace:
    """Leaves torch's flash attention to our kernel, where that is the faster."""
    if not any(op.target in (_FORWARD, _BACKWARD) for op in trace.ops) or not isa.HAS_OWN_KERNELS:
        return trace
    flow = Flow(trace)
    changed: dict[Op, Op] = {}
    for op in trace.ops:
        if op.target not in (_FORWARD, _BACKWARD):
            continue
        count = 3 if op.target is _FORWARD else 6
        tensors, settings = list(op.args[:count]), list(op.args[count:])
        settings += _DEFAULTS[len(settings) :]
        dropout, is_causal = settings
        if dropout or not _suits(op, *(tensors if op.target is _FORWARD else tensors[1:4])):
            continue
        options: tuple[Any, ...] = op.kwargs.get("attn_mask"), is_causal, op.kwargs.get("scale")
        if op.target is _BACKWARD:
            args = tensors[0], tensors[1:], *options, [x.meta.strides for x in op.outputs]
            changed[op] = Op.call(attention_backward, args, op.output, site=op.site)
        else:
            out, log_sum = op.output
            outputs: tuple[Any, ...] = (out, log_sum if flow.readers(log_sum) else None)
            strides = [x.meta.strides for x in outputs if x is not None]
            changed[op] = Op.call(attention, (*tensors, *options, strides), outputs, site=op.site)
    return trace.derive("Choice of attention kernels", [changed.get(op, op) for op in trace.ops]) if changed else trace
