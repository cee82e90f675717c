"""Overrides of torch's choice of dtype, for modules and ops that the user names."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

ModuleStack = Sequence[tuple[str, type]]  # the modules being called, outermost first: (path, class)


class Overrides(Protocol):
    def resolve(self, op: Callable[..., Any], modules: ModuleStack) -> tuple[torch.dtype, str, bool] | None:
        """The dtype for this call, the key that chose it, and whether that key names the op itself."""
