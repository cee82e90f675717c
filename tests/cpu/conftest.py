import functools
import zlib
from pathlib import Path

import pytest

from thunder_amp._cpu import attention, batched, convolving, isa, large_batch, native, small_batch
from thunder_amp._torch import onednn

HEADER = Path(__file__).parent / "avx512" / "immintrin.h"
# The disk cache goes by the flags, so they name the header's version.
EMULATED = (f"-I{HEADER.parent}", f"-DVERSION={zlib.crc32(HEADER.read_bytes())}", "-O1", "-fno-strict-aliasing")

CAN_WIDEN = isa.HAS_OWN_KERNELS
CAN_PAIR = CAN_WIDEN and onednn.has_bfloat16_vectors()
BUILDS = {
    "pairing": isa.PAIRING_FLAGS if CAN_PAIR else EMULATED,
    "widening": isa.WIDENING_FLAGS if CAN_WIDEN else (*EMULATED, "-DWIDENS"),
}

rebuilt = functools.cache(lambda library, flags: native.Library(library._name, flags, library._accept))


@pytest.fixture(autouse=True)
def checked_kernels(verified_results):
    """Every test here also checks what our kernels give against their traces."""


@pytest.fixture(params=["none", *BUILDS])
def instructions(request, monkeypatch):
    """Torch's kernels, then each build of ours. Instructions that this CPU lacks are emulated."""
    monkeypatch.setattr(isa, "HAS_OWN_KERNELS", request.param in BUILDS)
    monkeypatch.setattr(isa, "WIDENS", request.param == "widening")
    for module in (attention, batched, convolving, large_batch, small_batch):
        if request.param in BUILDS:
            other = rebuilt(module._library, BUILDS[request.param])
            assert other() is not None
        else:
            other = native.Library(module._library._name, (), is_wanted=lambda: False)
        monkeypatch.setattr(module._library, "__dict__", vars(other))  # in place, since decorators hold it
