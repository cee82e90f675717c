import functools

import pytest

from thunder_amp._cpu import isa, large_batch, native
from thunder_amp._torch import onednn

BUILDS = {"this CPU's": isa.FLAGS}
if isa.HAS_OWN_KERNELS and onednn.has_bfloat16_vectors():
    BUILDS = {"pairing": isa.PAIRING_FLAGS, "widening": isa.WIDENING_FLAGS}

library = functools.cache(lambda flags: native.Library("large_batch", flags))


@pytest.fixture(params=BUILDS)
def instructions(request, monkeypatch):
    """Each build of the large product that this CPU can run."""
    monkeypatch.setattr(large_batch, "_library", library(BUILDS[request.param]))
