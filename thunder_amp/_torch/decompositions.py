"""Torch's decompositions of ATen ops into its prims."""

import torch._refs.nn.functional  # importing registers decompositions
import torch._refs.special  # noqa: F401
from torch._decomp import decomposition_table
from torch._prims_common import canonicalize_dim

__all__ = ["canonicalize_dim", "decomposition_table"]
