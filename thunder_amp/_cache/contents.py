"""Evidence from a CPU weight's own bytes, for writes that no mark can show.

Each function notes the present contents and returns a test of whether a weight still has them. The caller
must first make sure that storage, offset, shape and strides are the same. No test holds on to the weight.
"""

import ctypes
import math
from collections.abc import Callable

import torch
from torch import Tensor

from thunder_amp._torch.dispatch import no_dispatch_modes
from thunder_amp._torch.storage import address_of

Unchanged = Callable[[Tensor], bool]

EXACT_BYTES = 16384
SAMPLE_SIZE = 64
# A prime, so that the checksum's rows and columns line up with no weight's own. Being odd also keeps the
# sign bits of a negated row from cancelling.
_ROW = 4099
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORDS = {1: "b", 2: "h", 4: "i", 8: "q"}
# One array type that is long enough for any weight, because ctypes makes a class for each length.
_Memory = ctypes.c_char * (1 << 46)


def checksum(weight: Tensor) -> Unchanged:
    """Covers every element: exact when small, else by the row and column sums of the bits."""
    if weight.nbytes <= EXACT_BYTES and _is_dense(weight):
        return _every_nth(weight, 1)
    sums = _sums(weight)

    def unchanged(weight: Tensor) -> bool:
        with no_dispatch_modes():
            return all(map(torch.equal, sums, _sums(weight)))

    return unchanged


def sample(weight: Tensor) -> Unchanged:
    """Covers at least SAMPLE_SIZE evenly spread elements, in about a microsecond."""
    if not _is_dense(weight):
        return checksum(weight)
    step = max(weight.numel() // SAMPLE_SIZE, 1)
    while step > 1 and math.gcd(step, weight.numel()) > 1:  # or all could fall in one column
        step -= 1
    return _every_nth(weight, step)


def _every_nth(weight: Tensor, step: int) -> Unchanged:
    # Reading the memory directly is several times quicker than the cheapest torch op.
    address, size = address_of(weight), weight.element_size()
    memory = memoryview(_Memory.from_address(address + int(weight.storage_offset()) * size)).cast("B")
    words = memory[: weight.nbytes].cast(_WORDS[size])[::step]  # type: ignore[call-overload]
    noted = words.tobytes()
    return lambda weight: address_of(weight) == address and words.tobytes() == noted


def _sums(weight: Tensor) -> tuple[Tensor, ...]:
    with no_dispatch_modes():
        weight = weight.detach()
        flat = weight.as_strided((weight.numel(),), (1,)) if _is_dense(weight) else weight.reshape(-1)
        bits = flat.view(_INTEGERS[weight.element_size()])
        whole = len(bits) - len(bits) % _ROW
        grid = bits[:whole].view(whole // _ROW, _ROW)
        # Summing in the same width wraps around, and needs no widened temporary.
        return grid.sum(0, dtype=bits.dtype), grid.sum(1, dtype=bits.dtype), bits[whole:].clone()


def _is_dense(weight: Tensor) -> bool:
    if weight.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(weight.stride(), weight.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
