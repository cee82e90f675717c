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
from thunder_amp._torch.storage import address_of, is_dense

Unchanged = Callable[[Tensor], bool]

_EXACT_BYTES = 64 << 10
SAMPLE_SIZE = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORDS = {1: "b", 2: "h", 4: "i", 8: "q"}
# One array type that is long enough for any weight, because ctypes makes a class for each length.
_AllBytes = ctypes.c_char * (1 << 46)


def can_compare(weight: Tensor) -> bool:
    """Whether comparing all its bytes is quicker than casting it again."""
    return weight.is_cpu and weight.nbytes <= _EXACT_BYTES and _is_dense(weight)


def whole(weight: Tensor) -> Unchanged:
    """Covers every element. The weight must be one that `can_compare` allows."""
    return _every_nth(weight, 1)


def sample(weight: Tensor) -> Unchanged:
    """Covers at least SAMPLE_SIZE evenly spread elements, in about a microsecond."""
    step = max(weight.numel() // SAMPLE_SIZE, 1)
    while step > 1 and math.gcd(step, weight.numel()) > 1:  # or all could fall in one column
        step -= 1
    if _is_dense(weight):
        return _every_nth(weight, step)
    noted = _gathered(weight, step)
    return lambda weight: _gathered(weight, step) == noted


def _every_nth(weight: Tensor, step: int) -> Unchanged:
    # Reading the memory directly is several times quicker than the cheapest torch op.
    address, size = address_of(weight), weight.element_size()
    memory = memoryview(_AllBytes.from_address(address + int(weight.storage_offset()) * size)).cast("B")
    words = memory[: weight.nbytes].cast(_WORDS[size])[::step]  # type: ignore[call-overload]
    noted = words.tobytes()
    return lambda weight: address_of(weight) == address and words.tobytes() == noted


def _gathered(weight: Tensor, step: int) -> list[int]:
    with no_dispatch_modes():
        bits = weight.detach().view(_INTEGERS[weight.element_size()])
        return bits.take(torch.arange(0, weight.numel(), step, device="cpu")).tolist()


def _is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or is_dense(weight.shape, weight.stride())
