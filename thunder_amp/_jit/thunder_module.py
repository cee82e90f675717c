"""What Thunder's own `ThunderModule` has beyond an `nn.Module`. A compiled module has it too, unless its class does."""

import contextlib
import functools
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch

from thunder_amp._torch.modules import own_buffers


def _set_buffer(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    own_buffers(module.get_submodule(path))[attribute] = value


# For each name, how to make its value from the module. No transform changes a compiled module's state, so the
# original state is the state. Only DistributedDataParallel shares gradients, and that has a `no_sync` of its own.
ATTRIBUTES: dict[str, Callable[[torch.nn.Module], Any]] = {
    "original_state_dict": lambda module: module.state_dict,
    "load_original_state_dict": lambda module: functools.partial(module.load_state_dict, strict=False),
    "no_sync": lambda module: contextlib.nullcontext,
    "set_buffer": lambda module: functools.partial(_set_buffer, module),
    # Private, but what Thunder's users reach for.
    "_model": lambda module: module,
    "_overrides_parameters": lambda module: MappingProxyType(dict(module.named_parameters())),
    "_overrides_buffers": lambda module: MappingProxyType(dict(module.named_buffers())),
}
