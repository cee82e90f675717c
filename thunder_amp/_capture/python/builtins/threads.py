"""The running thread, and locks. Tracing really takes a lock, and gives it back however it ends."""

import _thread
import functools
import threading
from collections.abc import Callable
from typing import Any

from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._errors import UnsupportedError, unguardable

_LOCKS = (_thread.LockType, _thread.RLock, threading.Semaphore)


def _may_give_up(blocking: bool = True, timeout: float | None = None) -> bool:
    return not blocking or timeout not in (None, -1)


class Threads:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._held: list[Any] = []
        machine.effects.undo_later(self._release_all)

    def table(self) -> dict[Any, Lookaside]:
        table: dict[Any, Lookaside] = {
            fn: functools.partial(self._thread, fn) for fn in (threading.current_thread, threading.main_thread)
        }
        for kind in _LOCKS:
            table |= dict.fromkeys((kind.acquire, kind.__enter__), self._acquire)
            table[kind.release] = self._release
            table[kind.__exit__] = lambda lock, *_: self._release(lock)
        table[threading.BoundedSemaphore.release] = self._release
        table[threading.Condition.__enter__] = lambda condition: self._acquire(condition._lock)
        table[threading.Condition.__exit__] = lambda condition, *_: self._release(condition._lock)
        return table

    def _thread(self, fn: Callable[[], threading.Thread]) -> Any:
        guards = self._machine.guards
        return guards.read(f"{guards.constant(fn)}()", fn(), f"{fn.__name__}()")

    def _acquire(self, lock: Any, *args: Any, **kwargs: Any) -> bool:
        if self._machine.is_private(lock):
            return bool(lock.acquire(*args, **kwargs))
        if _may_give_up(*args, **kwargs):
            raise unguardable("whether a lock is free")
        lock.acquire()
        self._held.append(lock)
        return True

    def _release(self, lock: Any, *count: int) -> None:
        if not self._machine.is_private(lock):
            if lock not in self._held or count:
                raise UnsupportedError("It releases a lock that it has not taken.")
            self._held.remove(lock)
        lock.release(*count)

    def refuse_held_locks(self) -> None:
        if self._held:
            raise UnsupportedError("It returns while it holds a lock.")

    def _release_all(self) -> None:
        while self._held:
            self._held.pop().release()
