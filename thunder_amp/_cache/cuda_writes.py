"""Clears the mark for the CUDA ops that do not.

The foreach and fused optimizer kernels write through read-only pointers. `record_stream` does nothing for a marked
storage, because the caching allocator takes it for somebody else's memory.
"""

import functools
from typing import Any

import torch
from torch.library import Library
from torch.optim.optimizer import register_optimizer_step_post_hook

from thunder_amp._torch.dispatch import OpOverload, all_operator_names, has_kernel
from thunder_amp._torch.overloads import schema_of

from . import blind_spots, threads, watch
from .lock import DeferringLock

_PREFIXES = ("aten::_foreach_", "aten::_fused_ada", "aten::_fused_sgd", "aten::_amp_foreach_", "aten::record_stream")
# With gradient accumulation the weights are marked again after each step, and the ops must stay intercepted.
_QUIET_STEPS = 3


def _written_positions(op: OpOverload) -> list[int]:
    return [i for i, argument in enumerate(schema_of(op).arguments) if argument.is_write and not argument.kwarg_only]


def _blind_ops() -> list[OpOverload]:
    ops = []
    for qualified in all_operator_names():
        if qualified.startswith(_PREFIXES) and has_kernel(qualified, "CUDA"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            ops.append(getattr(getattr(torch.ops.aten, name), overload or "default"))
    return list(filter(_written_positions, ops))


class CudaWrites:
    """Interception doubles the host's time for a fused optimizer. So an op is let go while no weight has a mark."""

    def __init__(self, lock: DeferringLock) -> None:
        """Marks are made under `lock`."""
        self._lock = lock
        self._free = _blind_ops()
        self._intercepted: dict[OpOverload, Library] = {}  # a registration lasts as long as its library
        self._called_in_vain: set[OpOverload] = set()
        self._quiet_steps = 0
        register_optimizer_step_post_hook(self._after_step)

    def expect_mark(self) -> None:
        self._quiet_steps = 0
        while self._free:
            op = self._free.pop()
            library = self._intercepted[op] = Library("aten", "IMPL")
            blind_spots.intercept(op, functools.partial(self._before, op, _written_positions(op)), library)

    def _before(self, op: OpOverload, written: list[int], *args: Any) -> None:
        if watch.marked_on_cuda:
            blind_spots.unmark_arguments(written, *args)
        else:
            self._called_in_vain.add(op)

    def _after_step(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or not self._called_in_vain:
            return
        with self._lock:
            self._quiet_steps += 1
            # The dispatcher would free the kernel under a thread that is in it.
            if self._quiet_steps < _QUIET_STEPS or watch.marked_on_cuda or threads.others_may_call_torch():
                return
            while self._called_in_vain:
                op = self._called_in_vain.pop()
                if self._intercepted.pop(op, None) is not None:
                    self._free.append(op)


cuda_writes = functools.cache(CudaWrites)
