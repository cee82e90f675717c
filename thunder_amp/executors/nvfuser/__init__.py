"""nvFuser as a fusion backend.

    ATen graph ──_lower──► Thunder prims ──_define──► FusionDefinition ──_kernel──► a callable

The middle step is Thunder's own translation. Thunder's passes are not run: `remove_redundant_casts` would drop
roundings that the program asked for.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._fusion import FUSIBLE
from thunder_amp._patches import versions
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.pytree import tree_leaves
from thunder_amp._transforms import BackendPasses
from thunder_amp.executors.nvfuser._lower import can_lower
from thunder_amp.executors.nvfuser._split import Splittable

__all__ = ["NvFuser", "is_installed"]

aten = torch.ops.aten

# That an op decomposes is not enough: cumsum's decomposition is quadratic, and others leave out eager's checks.
_FUSIBLE = FUSIBLE | {aten.nll_loss_forward, aten.nll_loss_backward, aten.var, aten.var_mean, aten.arange}
_FUSIBLE |= {aten._fused_rms_norm, aten._fused_rms_norm_backward, aten.mse_loss, aten.mse_loss_backward, aten.div}


class NvFuser:
    """Fuses CUDA regions with nvFuser."""

    name = "nvfuser"
    prefix = "nvFusion"
    passes = BackendPasses()

    def unavailable(self, device_type: str) -> str | None:
        if device_type != "cuda":
            return "nvFuser compiles for CUDA only"
        if not torch.cuda.is_available():
            return "torch sees no CUDA device"
        return _import_failure()

    def is_broken(self) -> bool:
        return is_installed()  # asked only once it has proved unavailable

    def serves(self, device_type: str) -> bool:
        return device_type == "cuda"

    def supports(self, op: OpOverload, args: tuple, kwargs: dict) -> bool:
        if op.overloadpacket not in _FUSIBLE and torch.Tag.pointwise not in op.tags:
            return False
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        return len(devices) <= 1 and can_lower(op, args, kwargs)

    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Sequence[torch.Tensor]]:
        return Splittable(graph, inputs)


def is_installed() -> bool:
    return importlib.util.find_spec("nvfuser_direct") is not None


@functools.cache
def _import_failure() -> str | None:
    if not is_installed():
        return f"nvFuser is not installed. {versions.NVFUSER_REQUIREMENT}"
    try:
        importlib.import_module("nvfuser_direct")
    except (ImportError, OSError) as error:
        return f"nvFuser fails to import beside torch {torch.__version__} ({error}). {versions.NVFUSER_REQUIREMENT}"
    return None
