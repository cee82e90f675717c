"""The one lock that compilations take, and the line that shows a long one's progress on a terminal."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from thunder_amp._torch.forks import forget_compile_threads

_QUIET_SECONDS = 2.0
# Steps this close together are one compilation to the person who waits: regions compile as they first run.
_SAME_COMPILATION_SECONDS = 1.0

# Fake tensors, FX and Inductor all keep process-wide state while they work.
_lock = threading.RLock()
_LONGEST_WAIT_TO_FORK = 60.0  # the thread that compiles might be waiting for the one that forks


class _Progress:
    def __init__(self) -> None:
        self.steps: list[str] = []
        self.started = self.ended = float("-inf")

    def show_until(self, done: threading.Event) -> None:
        if done.wait(self.started + _QUIET_SECONDS - time.monotonic()):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")
        console = Console(file=sys.stderr)
        with Live(spinner, console=console, transient=True, redirect_stdout=False, redirect_stderr=False):
            while not done.is_set():
                step = ": ".join(self.steps)
                spinner.update(text=Text(f"thunder_amp: {step} ({time.monotonic() - self.started:.0f} s)"))
                done.wait(0.2)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        if time.monotonic() - self.ended > _SAME_COMPILATION_SECONDS:
            self.started = time.monotonic()
        done = threading.Event()
        display = threading.Thread(target=self.show_until, args=(done,), daemon=True)
        display.start()
        try:
            yield
        finally:
            done.set()
            display.join()
            self.ended = time.monotonic()


_progress = _Progress()


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # it is None, a logger's stand-in that can only write, or closed
        return False


@contextlib.contextmanager
def compiling(step: str) -> Iterator[None]:
    """Hold the compile lock for one step of a compilation. Steps nest."""
    with _lock:
        on_terminal = not _progress.steps and _is_terminal(sys.stderr)
        _progress.steps.append(step)
        try:
            with _progress.shown() if on_terminal else contextlib.nullcontext():
                yield
        finally:
            _progress.steps.pop()


class _Fork(threading.local):
    """A fork waits for another thread's compilation, or the child would inherit its locks and half-made state."""

    holds_lock = False

    def before(self) -> None:
        self.holds_lock = _lock.acquire(timeout=_LONGEST_WAIT_TO_FORK)

    def in_parent(self) -> None:
        if self.holds_lock:
            _lock.release()

    def in_child(self) -> None:
        global _lock
        forget_compile_threads()
        if self.holds_lock:
            _lock.release()
        else:
            _lock = threading.RLock()
            _progress.steps.clear()


if hasattr(os, "register_at_fork"):
    _fork = _Fork()
    os.register_at_fork(before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child)
