"""Operators whose kernels call other operators. Eager's autocast reaches those inner calls, which no trace shows."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Op, Site, dtypes_in
from thunder_amp._state import AutocastState
from thunder_amp._torch.dispatch import DispatchKey, OpOverload, operator_registry

aten = torch.ops.aten

# Torch cannot be asked for these. They come from watching its kernels run the samples of its OpInfo database.
_ANYWHERE = {aten._trilinear, aten.affine_grid_generator, aten.linalg_pinv}
_ON_CUDA = {aten.ldexp, aten.mvlgamma, aten.linalg_matrix_exp}


def hides_casts(op: Op) -> bool:
    """Whether autocast would change what one of torch's own operators does inside."""
    packet = getattr(op.target, "overloadpacket", None)
    return packet in _ANYWHERE or (packet in _ON_CUDA and op.tensors[0].meta.device.type == "cuda")


@dataclass(eq=False)
class UnderAutocast:
    """A custom operator with no autocast rule: its body runs in the region that it was called in."""

    operator: OpOverload
    autocast: AutocastState
    site: Site
    dtypes: list[torch.dtype] | None = None  # of its results, once its fake implementation has given them

    @classmethod
    def wrap(cls, operator: OpOverload, autocast: AutocastState | None, site: Callable[[], Site]) -> Any:
        """`operator` as a trace must call it."""
        if autocast is None or operator.namespace in ("aten", "prims"):
            return operator
        devices = tuple(
            (device, enabled and not _has_rule(operator, device), dtype) for device, enabled, dtype in autocast.devices
        )
        if not any(enabled for _, enabled, _ in devices):
            return operator
        return cls(operator, replace(autocast, devices=devices, cache_enabled=False), site())

    def on_fakes(self, *args: Any, **kwargs: Any) -> Any:
        result = self.operator(*args, **kwargs)
        # Fake mode calls a fake implementation with autocast off, which matters if that too is made of torch's ops.
        kernel = operator_registry.find(self.operator.name()).fake_impl.kernel
        with contextlib.suppress(RuntimeError, AttributeError), self.autocast.applied():  # it may need fake mode's help
            if kernel is not None and dtypes_in(in_region := kernel(*args, **kwargs)) != dtypes_in(result):
                result = in_region
        self.dtypes = dtypes_in(result)
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.autocast.applied():
            result = self.operator(*args, **kwargs)
        if (dtypes := dtypes_in(result)) != self.dtypes:
            raise UnsupportedError(
                f"{self.site}: under autocast {self.operator} returns {dtypes}, but its fake implementation says "
                f"{self.dtypes}. Give it a rule with torch.library.register_autocast, or make the two agree."
            )
        return result


def _has_rule(operator: OpOverload, device: str) -> bool:
    key = getattr(DispatchKey, f"Autocast{device.upper()}", None)
    return key is not None and operator.has_kernel_for_dispatch_key(key)
