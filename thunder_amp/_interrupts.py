"""Holds signals back until a safe moment. An exception at a random place in torch's tracing can abort the process."""

import contextlib
import functools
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
    """A second Ctrl-C is not held back, so that something that hangs can still be ended.

    Other handlers wait for the end: one that saves a checkpoint must not meet fake tensors.
    """
    arrived: dict[int, Callable[[], Any]] = {}
    with contextlib.ExitStack() as at_end:
        at_end.callback(_deliver_all, arrived)
        for number in signal.valid_signals() if _is_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                at_end.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(_hold, arrived, handler))
        yield


def _hold(arrived: dict[int, Callable[[], Any]], handler: Callable[..., Any], number: int, frame: Any) -> None:
    call = functools.partial(handler, number, frame)
    if number != signal.SIGINT:
        arrived[number] = call
    elif _waiting:
        deliver_interrupt()
    else:
        _waiting.append(call)


def _deliver_all(arrived: dict[int, Callable[[], Any]]) -> None:
    with contextlib.ExitStack() as calls:  # each runs, even if another raises
        for call in (*arrived.values(), deliver_interrupt):
            calls.callback(call)
