"""The float32 products of attention with dropout, on a CPU whose 512-bit vectors torch's BLAS leaves unused."""

import struct

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import isa, native
from thunder_amp._ir import Op
from thunder_amp._torch.plain import are_plain

# batched.cpp's `Problem`: five numbers, an address and three strides for each factor, and two addresses.
_PROBLEM = struct.Struct("15q")
_LANES = _SCRATCH_ROWS = 16
_LEAST_WORK = 1 << 22
_MOST_ELEMENTS = 1 << 17  # of a right factor, which must stay in a core's own cache

_library = native.Library("batched", isa.FLAGS)


def is_batch_of_small_products(op: Op) -> bool:
    if op.target is not torch.ops.aten.bmm.default or op.kwargs or not op.output.meta.contiguous:
        return False
    a, b = (x.meta for x in op.args)
    is_float32 = a.device.type == "cpu" and a.dtype is torch.float32 and a.strided and b.strided
    return is_float32 and a.numel * b.example_shape[2] >= _LEAST_WORK and isa.HAS_OWN_KERNELS


@_library.needed_by
def small_bmm(a: Tensor, b: Tensor) -> Tensor:
    (batches, rows, inner), columns, threads = a.shape, b.shape[2], torch.get_num_threads()
    out = _buffers.empty((batches, rows, columns), torch.float32)
    suits = batches >= 2 * threads and 0 < inner * columns <= _MOST_ELEMENTS and 1 in b.stride()[1:]
    if not (suits and are_plain((a, b)) and (library := _library())):
        return torch.bmm(a, b, out=out)
    scratch = native.scratch(4 * threads * (inner + _SCRATCH_ROWS) * (columns + _LANES))
    factors = a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride()
    library.batched(_PROBLEM.pack(batches, rows, inner, columns, threads, *factors, out.data_ptr(), scratch.data_ptr()))
    return out
