"""Lends memory for large tensors, and sizes its slab by what the last steps asked for."""

import enum
import functools
import itertools
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_amp._torch.storage import empty_on_cpu

from . import placement
from .budget import BUDGET
from .slab import Slab
from .spares import Spares

# Below this size the C library keeps freed memory by itself.
LEAST_BYTES = 128 << 10
_ALIGNMENT = 64
# Between blocks, so that tensors whose sizes are powers of two do not compete for the same sets of the CPU's cache.
_GAP = 5 * _ALIGNMENT
_MOST_EVENTS = 1 << 14
_WORTH_SHRINKING = 0.97


class Use(enum.Enum):
    """What a tensor is for, which says how long it is likely to live. A wrong guess costs memory, not results."""

    WORK = enum.auto()  # until the end of the backward at most
    GRADIENT = enum.auto()  # of a weight: until the optimizer has stepped
    RESULT = enum.auto()  # for as long as the caller likes


class _Block(NamedTuple):
    reference: "weakref.ref[Any]"
    event: placement.Event
    slab: Slab | None  # None if it found no place, and has an allocation of its own
    offset: int
    size: int


class _Current(threading.local):
    use = Use.WORK


class Pool:
    def __init__(self) -> None:
        self.current = _Current()
        self._slab: Slab | None = None
        self._spares = Spares()
        self._blocks: dict[int, _Block] = {}  # by the id of the reference
        # A block can die in any thread and at any moment, so its callback only leaves a note here.
        self._dead: deque[weakref.ref[Any]] = deque()
        self._numbers = itertools.count()
        self._events: list[placement.Event] = []
        self._first_recorded = 0
        self._is_used = False
        self._largest_spill = 0  # the largest block that found no place
        self._is_first_guess = False  # a first step also holds its weights' copies for longer than later ones
        self._work_alive = self._work_at_last_call = 0
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        if self._lock.locked():  # by a thread that the child lacks, perhaps half way through a change
            self._lock = threading.Lock()
            self._blocks, self._slab, self._spares, BUDGET.buffers = {}, None, Spares(), 0

    def flat(self, count: int, dtype: torch.dtype, use: Use | None) -> Tensor:
        """A vector with a storage of its own."""
        use, self._is_used = use or self.current.use, True
        # Rather than wait for another thread, or for this one inside a finalizer, do without.
        if not self._lock.acquire(blocking=False):
            return torch.empty(count, dtype=dtype, device="cpu")
        try:
            if use is Use.RESULT:
                return torch.empty(0, dtype=dtype, device="cpu").set_(self._spares.take(count * dtype.itemsize))
            return self._lend(count, dtype, use is Use.GRADIENT)
        finally:
            self._lock.release()

    def _lend(self, count: int, dtype: torch.dtype, from_top: bool) -> Tensor:
        self._collect()
        nbytes, slab = count * dtype.itemsize, self._slab
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT + _GAP
        holder: object  # it dies when the memory can be used again
        if slab is not None and (offset := slab.holes.take(size, from_top)) is not None:
            holder = slab.memory[offset : offset + nbytes]
            tensor = torch.frombuffer(holder, dtype=dtype)
        else:
            tensor = torch.empty(count, dtype=dtype, device="cpu")
            holder, slab, offset = tensor.untyped_storage(), None, 0
            self._largest_spill = max(self._largest_spill, size)
        reference, event = weakref.ref(holder, self._dead.append), (next(self._numbers), size, from_top)
        self._blocks[id(reference)] = _Block(reference, event, slab, offset, size)
        self._note(event, size)
        return tensor

    def _collect(self) -> None:
        while self._dead:
            if (block := self._blocks.pop(id(self._dead.popleft()), None)) is not None:
                self._note(block.event, -block.size)
                if block.slab is not None:
                    block.slab.holes.give_back(block.offset, block.size)

    def _note(self, event: placement.Event, change: int) -> None:
        number, _, is_gradient = event
        if not is_gradient:
            self._work_alive += change
        if number >= self._first_recorded and len(self._events) < 16 * _MOST_EVENTS:
            self._events.append(event)

    def begin_call(self) -> None:
        if not self._is_used or not self._lock.acquire(blocking=False):
            return
        try:
            self._collect()
            # While activations pile up, as when a model's layers are compiled one by one, the step is not over.
            if self._work_alive <= self._work_at_last_call:
                self._spares.next_call()
                if self._overflowed or (self._is_first_guess and self._events) or len(self._events) >= _MOST_EVENTS:
                    self._resize()
            self._work_at_last_call = self._work_alive
        finally:
            self._lock.release()

    @property
    def _overflowed(self) -> bool:
        """A small block that finds no place is not worth a new slab."""
        return self._largest_spill > (self._slab.nbytes // 128 if self._slab else 0)

    def _resize(self) -> None:
        held = self._slab.nbytes if self._slab else 0
        allowed = (BUDGET.room + held) // _ALIGNMENT * _ALIGNMENT
        if self._overflowed and not self._is_first_guess:
            # It only grows here, or steps of two sizes would take turns at resizing it.
            wanted = allowed if allowed <= held else max(placement.stretch_for(self._events, _ALIGNMENT), held)
        elif self._is_first_guess or 2 * placement.peak(self._events) < held:
            wanted = placement.stretch_for(self._events, _ALIGNMENT)
            if not self._overflowed and wanted > _WORTH_SHRINKING * held:
                wanted = held
        else:
            wanted = held
        self._restart_record()
        self._is_first_guess = not held
        if (wanted := min(wanted, allowed)) != held:
            self._retire()
            if wanted >= LEAST_BYTES:
                self._slab = Slab(wanted)
                BUDGET.buffers += wanted

    def _restart_record(self) -> None:
        self._events, self._first_recorded, self._largest_spill = [], next(self._numbers), 0

    def _retire(self) -> None:
        slab, self._slab = self._slab, None
        if slab is not None:
            BUDGET.buffers -= slab.nbytes
            slab.retire()
            # The pool may never be called again, so each of its blocks now answers for itself.
            for key, block in list(self._blocks.items()):
                if block.slab is slab:
                    self._blocks[key] = block._replace(slab=None)
                    slab.discard_with(block.reference(), block.offset, block.size)

    def release(self, wait: bool = True) -> None:
        """Keep nothing. Tensors that are alive stay as they are."""
        if self._lock.acquire(blocking=wait):
            try:
                self._collect()
                self._retire()
                self._spares.forget()
                self._restart_record()
            finally:
                self._lock.release()


POOL = Pool()
_reservations: "weakref.WeakSet[Reservation]" = weakref.WeakSet()


class Reservation:
    """The first line of a forward that uses the pool. The pool's memory goes with the last of them."""

    def __init__(self) -> None:
        _reservations.add(self)
        weakref.finalize(self, _release_if_unused).atexit = False

    def __call__(self) -> None:
        POOL.begin_call()


def _release_if_unused() -> None:
    if not list(_reservations):
        POOL.release(wait=False)


def call_for(use: Use, kernel: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call a kernel that does not say itself what its tensors are for."""
    outer, POOL.current.use = POOL.current.use, use
    try:
        return kernel(*args)
    finally:
        POOL.current.use = outer


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, use: Use | None = None) -> Tensor:
    if math.prod(shape) * dtype.itemsize < LEAST_BYTES:
        return empty_on_cpu(tuple(shape), tuple(strides), dtype)
    span = 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
    return POOL.flat(span, dtype, use).as_strided_(shape, strides)


def empty(shape: Sequence[int], dtype: torch.dtype, use: Use | None = None) -> Tensor:
    return empty_strided(shape, _contiguous_strides(tuple(shape)), dtype, use)


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def empty_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_contiguous():
        return empty_strided(tensor.shape, tensor.stride(), dtype)
    return empty_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride(), dtype)
