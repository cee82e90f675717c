"""Torch's decompositions of ATen ops into its prims."""

from torch._decomp import decomposition_table
from torch._prims_common import canonicalize_dim

__all__ = ["canonicalize_dim", "decomposition_table"]
