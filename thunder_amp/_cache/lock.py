"""A lock that weak reference callbacks can work under."""

import os
import threading
from collections import deque
from collections.abc import Callable


class DeferringLock:
    """A reentrant lock with a queue of work that runs as soon as nobody holds it.

    A callback can fire at any allocation, in any thread, also half way through a change of the store. So it
    may neither wait for the lock nor walk in.
    """

    def __init__(self) -> None:
        self._deferred: deque[Callable[[], None]] = deque()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._lock.release()
        self._run_deferred()

    def defer(self, work: Callable[[], None]) -> None:
        """Run `work` under the lock: now if it is free, else when its holder lets go."""
        self._deferred.append(work)
        self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred and self._lock.acquire(blocking=False):
            self._depth += 1
            try:
                if self._depth > 1:
                    return
                while self._deferred:
                    self._deferred.popleft()()
            finally:
                self._depth -= 1
                self._lock.release()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0

    def _after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:  # its holder does not exist in the child
            self._reset()
