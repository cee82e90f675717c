"""What a fusion backend provides. The partitioning, the caching of kernels and the fall-back are shared."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._transforms.passes import BackendPasses

Kernel = Callable[..., Sequence[torch.Tensor]]


class Backend(Protocol):
    name: str  # as users write it in `executors=`
    prefix: str  # its regions are named prefix0, prefix1, ...
    passes: BackendPasses  # run whenever it is among the chosen backends

    def __hash__(self) -> int:
        """Compiled kernels are kept for each backend."""

    def unavailable(self, device_type: str) -> str | None:
        """Why it cannot serve this device type, or None if it can."""

    def is_broken(self) -> bool:
        """Whether the user installed it and it does not load, which deserves a warning when another takes over."""

    def serves(self, device_type: str) -> bool:
        """Whether it is meant for this device type at all."""

    def supports(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether it can fuse this op. The tensors are fake, and a cast is `aten._to_copy(x, dtype=...)`."""

    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Kernel:
        """Compile a graph of pure ATen ops, whose outputs must get the dtypes and strides of their `meta["val"]`.

        The inputs are fake tensors and SymInts; the kernel is called with real tensors and ints. May raise.
        """
