"""Which instructions our kernels multiply with on this CPU."""

from thunder_amp._processor import describe_processor
from thunder_amp._torch import onednn

_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-fno-strict-aliasing")
PAIRING_FLAGS, WIDENING_FLAGS = (*_AVX512, "-mavx512bf16"), (*_AVX512, "-DWIDENS")

# Torch's own kernels suit a CPU with a matrix unit, and one without AVX-512.
HAS_OWN_KERNELS = onednn.has_wide_vectors_only()
# Intel's vector instruction for bfloat16 does half the work of its float32 one. AMD's does twice the work.
WIDENS = HAS_OWN_KERNELS and (not onednn.has_bfloat16_vectors() or "Intel" in describe_processor())
FLAGS = WIDENING_FLAGS if WIDENS else PAIRING_FLAGS
