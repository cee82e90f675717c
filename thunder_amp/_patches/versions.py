"""The only module that compares versions. Give each difference a name here, and branch on the name elsewhere."""

import warnings

import torch
from looseversion import LooseVersion

SUPPORTED_TORCH = ("2.10", "2.11", "2.13", "2.14", "2.15")

NVFUSER_REQUIREMENT = (
    "nvFuser's wheels (nvfuser-cu128-torch210, nvfuser-cu130-torch210) need torch 2.10 built for the same CUDA, "
    "and Python 3.10 or 3.12"
)


def _release(version: str) -> str:
    """'2.13' for '2.13.0+cpu' and for '2.13.0a0+git1234'."""
    return ".".join(str(part) for part in LooseVersion(version).version[:2])


def torch_at_least(release: str) -> bool:
    """Whether the installed torch is `release` ('2.13') or later. A nightly counts as its release."""
    return bool(LooseVersion(_release(torch.__version__)) >= LooseVersion(release))


# Earlier releases derive cumprod's gradient by another formula for fake tensors than for real ones.
FAKE_CUMPROD_IS_EAGERS = torch_at_least("2.13")
# In earlier releases the C++ `linear` fixes the symbolic sizes of an input that is not contiguous.
LINEAR_KEEPS_SYMBOLS = torch_at_least("2.13")
# The settings with which Triton divides exactly and keeps subnormal numbers. Torch 2.10 has none for the latter.
EXACT_TRITON = (
    {"eager_numerics.division_rounding": True, "eager_numerics.disable_ftz": True}
    if torch_at_least("2.11")
    else {"emulate_divison_rounding": True}
)


def warn_if_untested() -> None:
    if _release(torch.__version__) not in SUPPORTED_TORCH:
        warnings.warn(
            f"thunder_amp has not been tested with torch {torch.__version__}; it supports "
            f"{', '.join(SUPPORTED_TORCH)}. Compare your results with eager's before you rely on them.",
            stacklevel=2,
        )
