"""Holds Ctrl-C back until a safe moment. An exception at a random place in torch's tracing can abort the process."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_waiting: list[Callable[[], Any]] = []


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def deliver_interrupt() -> None:
    """Run the handler of a Ctrl-C that has been held back. Python's own raises KeyboardInterrupt."""
    if _waiting and _is_main_thread():
        _waiting.pop()()


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """A second Ctrl-C is not held back, so that something that hangs can still be ended."""
    handler = signal.getsignal(signal.SIGINT) if _is_main_thread() else None
    if not callable(handler):
        yield
        return

    def hold(number: int, frame: Any) -> None:
        if _waiting:
            deliver_interrupt()
        else:
            _waiting.append(lambda: handler(number, frame))

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver_interrupt()
