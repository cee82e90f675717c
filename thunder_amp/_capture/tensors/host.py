"""What the handlers of torch calls get from the rest of a capture."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._ir import Handle, Op, Site
from thunder_amp._paths import ModulePaths
from thunder_amp._policy import ModuleStack
from thunder_amp._torch.flags import Flags

Tensor = torch.Tensor


class Host(Protocol):
    """What the tensor half of a capture needs from the Python half."""

    recorder: Recorder
    uniform: dict[int, Tensor]  # the results of torch.rand

    def site(self) -> Site: ...
    def modules(self) -> ModuleStack: ...
    def paths(self) -> ModulePaths: ...
    def note_call(self, ops: Sequence[Op]) -> None: ...
    def note_failure(self, error: BaseException) -> None: ...
    def own_flags(self, device_types: set[str]) -> Flags | None: ...
    def replay(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None: ...
    def for_backward(self, value: Any) -> Handle: ...
