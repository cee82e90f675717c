"""What a fusion backend provides. The partitioning, the caching of kernels and the fall-back are shared."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, runtime_checkable

import torch

from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._transforms import BackendPasses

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

    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> "Kernel | Future[Any]":
        """Compile a graph of pure ATen ops, whose outputs must get the dtypes and strides of their `meta["val"]`.

        The inputs are fake tensors and SymInts; the kernel is called with real tensors and ints. May raise.
        """


@runtime_checkable
class Warmable(Protocol):
    """A kernel that has a quicker way once it has run."""

    def shortcut(self, usual: Kernel, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Kernel:
        """What to call in place of `usual`, which has just run this kernel on these tensors and sizes.

        Both take tensors that are laid out alike, and then ints that change nothing. Neither may clear a tensor's
        copy-on-write mark. Addresses, the current device and the current stream may differ from call to call.
        """


@runtime_checkable
class Portable(Protocol):
    """A backend whose kernels are files. They are built together, kept for later processes, or built by another."""

    def is_portable(self, device_type: str) -> bool:
        """If so, `compile` returns a Future of something that can be pickled, and `load` makes the kernel of that."""

    def load(self, files: Any) -> Kernel:
        """Raises an OSError or an ImportError if they are gone."""

    def warm_up(self) -> None:
        """Begin, in another thread, what the first kernel would have to wait for."""


@functools.cache
def portable(backend: Backend, device_type: str) -> Portable | None:
    return backend if isinstance(backend, Portable) and backend.is_portable(device_type) else None
