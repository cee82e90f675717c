"""Dropout's mask on the CPU: eager's very bits, drawn many times faster and saved in one byte each."""

import ctypes
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_amp import _buffers
from thunder_amp._cpu import native
from thunder_amp._ir import Builder, Flow, Op, Trace, replaced
from thunder_amp._transforms import Context

aten = torch.ops.aten

LEAST_ELEMENTS = 1 << 14
# Torch's serialized state: the seed, one more than the words left, a flag, the next word's index, then the words.
_HEADER = struct.Struct("<Qiiq")
_WORDS = 624


def _draw(kernel: ctypes.CDLL, mask: Tensor, probability: float, generator: torch.Generator) -> bool:
    """Whether it could: another thread may draw from the generator meanwhile."""
    before = generator.get_state()
    state = before.clone()
    header = (ctypes.c_char * _HEADER.size).from_address(state.data_ptr())
    seed, left, seeded, _ = _HEADER.unpack(header)
    used = kernel.bernoulli(
        ctypes.c_void_p(state.data_ptr() + _HEADER.size),
        ctypes.c_int64(_WORDS + 1 - left),
        ctypes.c_uint64(math.ceil(probability * 2**53)),
        ctypes.c_void_p(mask.data_ptr()),
        ctypes.c_int64(mask.numel()),
    )
    _HEADER.pack_into(header, 0, seed, _WORDS + 1 - used, seeded, used)
    if not torch.equal(generator.get_state(), before):
        return False
    generator.set_state(state)
    return True


def _gives_torchs_masks(kernel: ctypes.CDLL) -> bool:
    """Some builds of torch draw them from MKL on some CPUs, and are quick themselves."""

    def draws(by_words: bool) -> tuple[Tensor, Tensor]:
        generator, mask = torch.Generator().manual_seed(0), torch.empty(1000, dtype=torch.bool, device="cpu")
        torch.rand(1, generator=generator, dtype=torch.float32, device="cpu")  # so that pairs straddle states
        if by_words:
            _draw(kernel, mask, 0.7, generator)
        else:
            mask.bernoulli_(0.7, generator=generator)
        return mask, generator.get_state()

    return all(map(torch.equal, draws(True), draws(False)))


_kernel = native.Library("bernoulli", ["-ftree-loop-vectorize"], _gives_torchs_masks)


@_kernel.needed_by
def bernoulli_mask(shape: Sequence[int], probability: float) -> Tensor:
    """Zeros and ones. Generated kernels read bytes as vectors, and booleans one by one."""
    mask, kernel = _buffers.empty(shape, torch.uint8), _kernel()
    if kernel is None or not mask.numel() or not _draw(kernel, mask, probability, torch.default_generator):
        mask.bernoulli_(probability)
    return mask


def draw_masks(trace: Trace, context: Context) -> Trace:
    """Needs a simplified trace. Leaves each large new tensor that `bernoulli_` filled as the cast of a mask."""
    flow = Flow(trace)
    replacements: dict[Op, list[Op]] = {}
    for op in trace.ops:
        if op.target is not aten.bernoulli_.float or op.kwargs:
            continue
        noise, meta = op.args[0], op.output.meta
        probability = op.args[1] if len(op.args) > 1 else 0.5  # torch leaves out an argument that has its default
        if type(probability) is not float or not 0 <= probability <= 1 or not meta.dtype.is_floating_point:
            continue
        empty = flow.maker(noise)
        if empty is None or empty.target is not aten.empty_like.default or flow.only_reader(noise) is not op:
            continue
        # Torch fills a tensor in the order of its memory.
        if meta.device.type == "cpu" and meta.contiguous and meta.numel >= LEAST_ELEMENTS:
            build = Builder(trace.namer, op.site, meta.device)
            mask = build.call(
                bernoulli_mask, (list(meta.shape), probability), build.like(meta.to(torch.uint8)), keep=True
            )
            replacements |= {empty: [], op: [*build.ops, Op.cast(mask, op.output, site=op.site)]}
    return trace.derive("Drawing of masks", replaced(trace, replacements)) if replacements else trace
