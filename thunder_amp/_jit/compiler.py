"""Finds the compilation that fits a call, or makes it."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from types import TracebackType
from typing import Any

import torch
from thunder.core.options import CACHE_OPTIONS, SHARP_EDGES_OPTIONS

from thunder_amp._capture import Capture, Check, Graph, SizeHistory, capture
from thunder_amp._compiling import compiling
from thunder_amp._errors import CompilationLimitWarning, UnguardedValueWarning, UnsupportedError
from thunder_amp._jit.entry import Entry
from thunder_amp._jit.options import Options
from thunder_amp._jit.stats import Stats
from thunder_amp._policy import require_matches
from thunder_amp._state import MODE_NAMES, modes

Tensor = torch.Tensor

_MOST_KEYS = 4096
# A function may be switched between more settings than it should be compiled for shapes.
_SETTINGS_PER_SHAPE = 8
_tracing = threading.local()
_eager_threads: list[int] = []


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """On this thread, compiled functions run their original code."""
    _eager_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _eager_threads.remove(threading.get_ident())


def _shapes(values: Any, nested: bool = False) -> tuple[Any, ...]:
    """Enough of a call's arguments to find its compilation by hash, however many there are."""
    shapes: list[Any] = []
    for x in values:
        if isinstance(x, Tensor):
            shapes.append(None if x.is_nested else x.shape)
        elif not nested and type(x) in (dict, list, tuple) and len(x) <= 16:
            shapes += _shapes(x.values() if type(x) is dict else x, True)
    return tuple(shapes)


class Compiler:
    def __init__(self, options: Options, name: str, sizes: SizeHistory | None = None) -> None:
        self.options, self.name, self.stats = options, name, Stats()
        self._entries: list[Entry] = []
        self._by_key: dict[Hashable, tuple[Entry, ...]] = {}  # those that have served a call with this key
        self._sizes: dict[str, tuple[tuple[int, ...], tuple[bool, ...]]] = dict(sizes or {})
        self._symbolic = options.symbolic
        self._warned_of_limit = False

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _eager_threads and threading.get_ident() in _eager_threads:
            return fn(*args, **kwargs)
        key = modes(), _shapes((*args, *kwargs.values()) if kwargs else args)
        for entry in self._by_key.get(key, ()):
            result = entry.call(fn, args, kwargs, self.stats)
            if type(result) is not Check:
                return result
        if getattr(_tracing, "active", False):  # called by code that an outer trace runs natively
            return fn(*args, **kwargs)
        # Tracing may itself change what it read, by a lazy import for one, so one more try is allowed.
        for _ in range(3):
            found = self._find_or_compile(key[0], fn, args, kwargs)
            if found is None:
                self.stats.eager_calls += 1
                return fn(*args, **kwargs)
            if self.options.data.cache_option is not CACHE_OPTIONS.NO_CACHING:
                if len(self._by_key) >= _MOST_KEYS:
                    self._by_key.clear()
                self._by_key[key] = (found, *(entry for entry in self._by_key.get(key, ()) if entry is not found))
            result = found.call(fn, args, kwargs, self.stats)
            if type(result) is not Check:
                return result
        raise UnsupportedError(f"{self.name} reads a value that is different each time it is looked at: {result.text}.")

    def _find(self, now: tuple[Hashable, ...], *call: Any) -> tuple[Entry | None, list[Check]]:
        failures = []
        for entry in reversed(self._entries):
            if entry.modes == now:
                if (failure := entry.call(*call, None)) is None:
                    return entry, []
                failures.append(failure)
        return None, failures

    def _find_or_compile(self, now: tuple[Hashable, ...], *call: Any) -> Entry | None:
        """None if the call is to run eagerly."""
        entry, failures = self._find(now, *call)
        if entry is not None or self._over_limit(now, failures):
            return entry
        with compiling(f"tracing {self.name}"):
            entry, failures = self._find(now, *call)  # another thread may have been first
            if entry is None:
                entry = self._compile(now, failures, *call)
        return entry

    def _over_limit(self, now: tuple[Hashable, ...], failures: list[Check]) -> bool:
        if not failures:
            return False
        limit = self.options.max_compilations
        for_shapes = sum(
            entry.modes == now and (entry.cause is None or entry.cause.about_shape) for entry in self._entries
        )
        cause = failures[0]
        if len(failures) < limit * _SETTINGS_PER_SHAPE and not (cause.about_shape and for_shapes >= limit):
            return False
        if not self._warned_of_limit:
            self._warned_of_limit = True
            warnings.warn(
                f"{self.name} has been compiled {len(failures)} times, and now {cause.text}. Calls that fit none of "
                "those compilations run eagerly. Pad the inputs to a few shapes, pass changing numbers as tensors, "
                f"or raise max_compilations (now {limit}).",
                CompilationLimitWarning,
                stacklevel=5,
            )
        return True

    def _compile(self, now: tuple[Hashable, ...], failures: list[Check], *call: Any) -> Entry:
        cause = failures[0] if failures else None
        sizes_vary = any(failure.about_shape for failure in failures) or any(
            any(flags) for _, flags in self._sizes.values()
        )
        captured = None
        if self._symbolic and sizes_vary:
            try:
                captured = self._capture(*call, symbolic=True)
            except Exception as error:  # with fixed sizes it may well work; if not, that error is the clearer one
                without_symbols = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        if captured is None:
            captured = self._capture(*call, symbolic=False)
            if self._symbolic and sizes_vary:
                self._symbolic = False
                self.stats.recompilations.append(
                    f"sizes are fixed from here on, as symbolic ones failed ({without_symbols})"
                )
        # A function's modules are known only now. One of Dynamo's graphs sees just a part of them.
        if self.options.policy and not self.stats.cache_misses and not isinstance(call[0], Graph):
            require_matches(self.options.policy, captured.module_classes, captured.outermost_modules)
        self._report(captured.unguarded)
        entry = Entry(captured, self.options, now, torch.is_grad_enabled(), cause)
        if self._entries:
            changed = [
                name for name, old, new in zip(MODE_NAMES, self._entries[-1].modes, now, strict=True) if old != new
            ]
            self.stats.recompilations.append(cause.text if cause else f"{' and '.join(changed)} changed")
        self._sizes.update(captured.sizes)
        self.stats.cache_misses += 1
        if self.options.data.cache_option is not CACHE_OPTIONS.NO_CACHING:
            self._entries.append(entry)
        return entry

    def _capture(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, symbolic: bool
    ) -> Capture:
        data = self.options.data
        _tracing.active = True
        try:
            return capture(
                fn,
                args,
                kwargs,
                argument_names=_argument_names(fn),
                history=self._sizes,
                symbolic=symbolic,
                policy=self.options.policy,
                autograd=not data.disable_torch_autograd_support,
                record_history=data.debug_options.record_interpreter_history,
            )
        except Exception as error:
            # On Python 3.10 a bare `raise` would bring the old traceback back.
            raise error.with_traceback(_users_frames(error.__traceback__))  # noqa: B904
        finally:
            _tracing.active = False

    def _report(self, unguarded: list[str]) -> None:
        for what in unguarded:
            message = f"{what}. That cannot be guarded: the trace keeps what it saw when it was made."
            if self.options.data.sharp_edges is SHARP_EDGES_OPTIONS.ERROR:
                raise UnsupportedError(message)
            warnings.warn(message, UnguardedValueWarning, stacklevel=6)


def _argument_names(fn: Callable[..., Any]) -> list[str]:
    if isinstance(fn, Graph):
        return fn.argument_names
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # a built-in without a signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without the interpreter's frames, of which there are ten for each of the user's."""
    kept = []
    while traceback is not None:
        filename = traceback.tb_frame.f_code.co_filename.replace("\\", "/")
        if (
            traceback.tb_next is None
            or not filename.endswith(("thunder/core/interpreter.py", "_patches/interpreter.py"))
            and "/_capture/python/" not in filename
        ):
            kept.append(traceback)
        traceback = traceback.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
