"""Compilations that are under way, in other threads or in the worker process."""

import contextlib
import contextvars
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from thunder_amp._compiling import compiling
from thunder_amp._torch.modes import compiler_stance

T = TypeVar("T")

# A fork or a Ctrl-C begins a new one: what was under way will never end, or fails for no fault of its own.
_era = 0
_told: set[str] = set()
_is_starting = False


def _new_era() -> None:
    global _era, _is_starting
    _era, _is_starting = _era + 1, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_era)


def is_forbidden() -> bool:
    """Whether `torch.compiler.set_stance` says that nothing may be compiled now."""
    return compiler_stance() in ("eager_on_recompile", "fail_on_recompile")


def are_more_coming() -> bool:
    """Whether builds are being started one after the other, and nobody waits for any of them yet."""
    return _is_starting


@contextlib.contextmanager
def starting(is_starting: bool = True) -> Iterator[None]:
    global _is_starting
    before, _is_starting = _is_starting, is_starting
    try:
        yield
    finally:
        _is_starting = before


def settle(future: "Future[T]", fn: Callable[..., T], *args: Any) -> "Future[T]":
    """Give `future` the result of the call, or its error."""
    try:
        future.set_result(fn(*args))
    except Exception as error:
        future.set_exception(error)
    return future


def in_thread(fn: Callable[..., T], *args: Any) -> "Future[T]":
    """For work that mostly waits for a compiler. The thread has this one's settings, and does not delay the exit."""
    future: Future[T] = Future()
    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(settle, future, fn, *args), name="thunder_amp build", daemon=True).start()
    return future


class CompileError(RuntimeError):
    """One that happened in the worker. Its text is the summary of the real one."""


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    return first_line if isinstance(error, CompileError) else f"{type(error).__name__}: {first_line}"


class Build(Generic[T]):
    """`load` makes the value of the future's result, in the thread that first asks for it."""

    def __init__(self, future: "Future[Any]", load: Callable[[Any], T], *, in_background: bool = False) -> None:
        self._future, self._load, self._in_background = future, load, in_background
        self._era = _era
        self._is_loaded = self._has_warned = False
        self._value: T | None = None
        self.failure: str | None = None

    @classmethod
    def of(cls, value: T) -> "Build[T]":
        return cls(settle(Future(), lambda: value), lambda x: x)

    @property
    def is_done(self) -> bool:
        return self._future.done()

    @property
    def is_lost(self) -> bool:
        """Whether it must be started again."""
        return self._era != _era and not (self._is_loaded or (self.is_done and self._future.exception() is None))

    def wait(self) -> None:
        if not self.is_done:
            with _waiting():
                self._future.exception()

    def value(self) -> T | None:
        """Waits for it. None if it has failed."""
        if not self._is_loaded:
            self.wait()
            try:
                self._value = self._load(self._future.result())
            except Exception as error:
                self.failure = summary(error)
            self._is_loaded = True
        return self._value

    def fail(self, error: Exception) -> None:
        self._value, self.failure = None, summary(error)

    def warn(self, message: str) -> None:
        """Of its failure, once. In the background, builds that fail for one cause give one warning between them."""
        assert self.failure is not None
        is_known = self._has_warned or (self._in_background and self.failure in _told)
        self._has_warned = True
        if not is_known:
            if self._in_background:
                _told.add(self.failure)
            warnings.warn(f"{message} {self.failure}", stacklevel=4)


@contextlib.contextmanager
def _waiting() -> Iterator[None]:
    with compiling("compiling kernels"), starting(False):
        try:
            yield
        except KeyboardInterrupt:  # which the compilers got too
            _new_era()
            raise


def compile_together(targets: Iterable[Any], in_background: bool) -> None:
    """Start on the kernels of all that has a method `compile_ahead(in_background)`, which returns a Build or None.

    A target may also have `libraries` that have this method.
    """
    parts = (part for target in targets for part in getattr(target, "libraries", [target]))
    builds = (part.compile_ahead(in_background) for part in parts if hasattr(part, "compile_ahead"))
    if in_background:
        list(builds)  # which starts them
        return
    with _waiting():
        with starting():
            started = list(filter(None, builds))
        for build in started:
            build.wait()


def after_compiling(targets: list[Any], in_background: bool, function: Callable[..., T]) -> Callable[..., T]:
    """`function`, whose first call begins with `compile_together`."""

    def call(*args: Any) -> T:
        if targets:
            compile_together(list(targets), in_background)
            targets.clear()
        return function(*args)

    return call
