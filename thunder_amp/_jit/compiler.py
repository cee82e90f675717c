"""Finds the compilation that fits a call, or makes it, or hands the call to the fall-back."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from thunder.core.options import CACHE_OPTIONS

from thunder_amp._capture import Capture, Check, Failure, FxGraph, SizeHistory, Symbolic, capture
from thunder_amp._compiling import compiling
from thunder_amp._errors import CompilationLimitWarning, PolicyError, ThunderOnlyError, UnsupportedError, summary
from thunder_amp._fusion import portable
from thunder_amp._interrupts import interrupts_held
from thunder_amp._ir import FLOAT_PREFIX, tensors_in
from thunder_amp._jit import sharing
from thunder_amp._jit.entry import Entry
from thunder_amp._jit.fallback import Fallback, Invocation, PartFallback
from thunder_amp._jit.options import Options
from thunder_amp._jit.refusal import Reason, Refusal
from thunder_amp._jit.stats import Stats
from thunder_amp._policy import require_matches
from thunder_amp._state import changed_modes, modes, settled, untraceable_mode
from thunder_amp._torch.autograd import top_saved_tensor_hooks
from thunder_amp._torch.dynamo import hidden_from_dynamo
from thunder_amp._torch.frames import MODULE_CALL
from thunder_amp._torch.modes import compiler_stance
from thunder_amp._torch.tracing import marked_dims

Tensor = torch.Tensor
Modes = tuple[Hashable, ...]

_MOST_KEYS = 4096
# A function may be switched between more settings than it should be compiled for shapes.
_SETTINGS_PER_SHAPE = 8
# Tracing may itself change what it read, by a lazy import for one, so a new trace need not fit the call that made it.
_TRIES = 3
_ASKED_FOR = Reason("torch.compiler.set_stance asks for it.")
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
    def __init__(
        self,
        options: Options,
        name: str,
        sizes: SizeHistory | None = None,
        *,
        family: list["Compiler"] | None = None,
        make_fallback: Callable[[Stats], PartFallback] | None = None,
    ) -> None:
        """The compilers of one `family` are those of like parts of a function, and know what the others refused."""
        self.options, self.name, self.stats = options, name, Stats()
        self._entries: list[Entry] = []
        self._by_key: dict[Hashable, tuple[Entry, ...]] = {}  # those that have served a call with this key
        self._refusals: dict[Hashable, Refusal] = {}  # by the modes and the place of the failure
        self._sizes = dict(sizes or {})
        self._symbolic = Symbolic.NOTHING if options.dynamic is False else Symbolic.FLOATS_TOO
        self._arguments_vary = options.dynamic is True
        self._is_caching = options.data.cache_option is not CACHE_OPTIONS.NO_CACHING
        self._limit: Reason | None = None
        self._family, self._terms = family, sharing.terms_of(options, is_part=family is not None)
        if family is not None:
            family.append(self)
        self._fallback = make_fallback(self.stats) if make_fallback else Fallback(options, name, self.stats, Compiler)

    @hidden_from_dynamo  # Dynamo passes over a caller that holds no tensor, and would start here
    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _eager_threads and threading.get_ident() in _eager_threads:
            return fn(*args, **kwargs)
        try:
            key = modes(), _shapes((*args, *kwargs.values()) if kwargs else args)
            entries = self._by_key.get(key, ())
        except TypeError:  # symbolic sizes, from some other tracer
            key, entries = (modes(), ()), ()
        for entry in entries:
            result = entry.call(fn, args, kwargs, self.stats)
            if type(result) is not Check:
                return result
            if result.error is not None:
                return self._after_error(result.error, Invocation(fn, args, kwargs))
        if getattr(_tracing, "active", False):  # called by code that an outer trace runs natively
            return fn(*args, **kwargs)
        return self._run_new(key, Invocation(fn, args, kwargs))

    def _run_new(self, key: tuple[Modes, Hashable], call: Invocation) -> Any:
        """A call that none of the traces for its key fits."""
        if compiler_stance() == "force_eager":
            return self._follow_stance(call)
        if (mode := untraceable_mode()) is not None:
            return self._give_up(call, f"It is called under {mode}, which a compiled function would bypass.")
        for _ in range(_TRIES):
            found = self._find_or_compile(key[0], call)
            if isinstance(found, Failure):
                return self._after_failure(found, key[0], call)
            if found is _ASKED_FOR:
                return self._follow_stance(call)
            if isinstance(found, Reason):
                return self._fallback.run(call, found, compile_parts=found is not self._limit)
            if self._is_caching and found.modes == key[0]:
                if len(self._by_key) >= _MOST_KEYS:
                    self._by_key.clear()
                self._by_key[key] = (found, *(entry for entry in self._by_key.get(key, ()) if entry is not found))
            result = found.call(*call, self.stats)
            if type(result) is not Check:
                return result
            if result.error is not None:
                return self._after_error(result.error, call)
        unstable = UnsupportedError(f"It reads a value that is different each time it is looked at: {result.text}.")
        return self._after_failure(Failure(unstable), key[0], call)

    def _follow_stance(self, call: Invocation) -> Any:
        return self._fallback.run(call, _ASKED_FOR, compile_parts=False, tell=False)

    def _give_up(self, call: Invocation, cause: str) -> Any:
        if self.options.fullgraph:
            raise UnsupportedError(f"{self.name} cannot be compiled here. {cause}")
        return self._fallback.run(call, Reason(cause), compile_parts=False)

    def _after_failure(self, failure: Failure, now: Modes, call: Invocation) -> Any:
        if self.options.fullgraph or isinstance(failure.error, (PolicyError, ThunderOnlyError)):
            raise failure.for_the_user()
        failure.drop_traceback()
        reason = Reason.of(failure)
        refusal = Refusal(failure, now, self._refusals.get((now, reason.key)))
        if isinstance(failure.error, UnsupportedError):
            self._refusals[now, reason.key] = refusal
            return self._fallback.run(call, reason, compile_parts=True)
        # Most likely the function's own error, which eager raises too, and should raise without delay. But under a
        # checkpoint this call must run as the next one will.
        result = self._fallback.run(call, reason, compile_parts=top_saved_tensor_hooks(True) is not None, tell=False)
        self._refusals[now, reason.key] = refusal
        self._fallback.tell(reason)
        return result

    def _after_error(self, error: Exception, call: Invocation) -> Any:
        """A trace failed on this call's values. Eager raises the same, unless the function catches it."""
        cause = error.cause if isinstance(error, UnsupportedError) else f"Its trace raised {summary(error)}"
        self.stats.calls -= 1
        result = self._fallback.run(call, Reason(cause), compile_parts=False, tell=False)
        self._fallback.tell(Reason(cause))
        return result

    def _find(self, now: Modes, call: Invocation) -> tuple[Entry | Reason | None, list[Check]]:
        failures = []
        for entry in reversed(self._entries):
            if entry.modes == now:
                if (failure := entry.call(*call, None)) is None:
                    return entry, []
                failures.append(failure)
        for refusal in list(self._refusals.values()):
            if refusal.modes == now and refusal.fits(*call):
                return refusal.reason, []
        return None, failures

    def _borrow(self, now: Modes, call: Invocation) -> Entry | Reason | None:
        """What the compiler of another module has found out about such a call."""
        for entry, sizes in sharing.offered(call, self.options, self._terms):
            if entry.modes == now and entry not in self._entries and entry.call(*call, None) is None:
                self._entries.append(entry)
                self._sizes.update(sizes)
                return entry
        for other in self._family or ():
            for key, refusal in list(other._refusals.items()):
                if refusal.modes == now and refusal.fits(*call):
                    self._refusals[key] = refusal
                    return refusal.reason
        return None

    def _find_or_compile(self, now: Modes, call: Invocation) -> Entry | Reason | Failure:
        found, failures = self._find(now, call)
        found = found or self._borrow(now, call) or self._over_limit(now, failures, call)
        if found is not None:
            return found
        if (stance := compiler_stance()) == "eager_on_recompile":
            return _ASKED_FOR
        if stance == "fail_on_recompile":
            why = self._what_changed(now, failures, call)
            raise RuntimeError(f"{self.name} must be compiled, which the stance 'fail_on_recompile' forbids: {why}.")
        with compiling(f"tracing {self.name}"), interrupts_held():
            found, failures = self._find(now, call)  # another thread may have been first
            return found or self._borrow(now, call) or self._compile(now, failures, call)

    def _what_changed(self, now: Modes, failures: list[Check], call: Invocation) -> str:
        """Since the trace that came nearest to fitting. `failures` are those of the traces for `now`, newest first."""
        if failures:
            tried = zip((x for x in reversed(self._entries) if x.modes == now), failures, strict=False)
            entry, failure = max(tried, key=lambda pair: pair[0].progress(pair[1]))
            return entry.describe(failure, *call)
        return changed_modes(self._entries[-1].modes, now) if self._entries else "this is its first call"

    def _over_limit(self, now: Modes, failures: list[Check], call: Invocation) -> Reason | None:
        if not failures:
            return None
        limit, cause = self.options.max_compilations, failures[0]
        for_shapes = sum(
            entry.modes == now and (entry.cause is None or entry.cause.about_shape) for entry in self._entries
        )
        if cause.about_shape and for_shapes >= limit:
            count = f"{for_shapes} times for shapes, which is max_compilations"
        elif len(failures) >= limit * _SETTINGS_PER_SHAPE:
            count = f"{len(failures)} times, which is {_SETTINGS_PER_SHAPE} times max_compilations"
        else:
            return None
        self._limit = self._limit or Reason(
            f"It has been compiled {count}, and now {self._what_changed(now, failures, call)}. Calls that fit none of "
            "those compilations run eagerly. "
            "Pad the inputs to a few shapes, pass changing numbers as tensors, or raise max_compilations.",
            warning=CompilationLimitWarning,
        )
        return self._limit

    def _compile(self, now: Modes, failures: list[Check], call: Invocation) -> Entry | Failure:
        cause = failures[0] if failures else None
        self._warm_up(call)
        captured = self._capture_for_sizes(failures, call)
        if isinstance(captured, Failure):
            return captured
        now = settled(now)
        # A function's modules are known only now. One of Dynamo's graphs sees just a part of them.
        if self.options.policy and not self.stats.cache_misses and not isinstance(call.fn, FxGraph):
            require_matches(self.options.policy, captured.module_classes, captured.outermost_modules)
        try:
            entry = Entry(captured, self.options.detached(), now, torch.is_grad_enabled(), cause)
        except Exception as error:
            if len(self.options.transforms) > 1:  # the user's own may have raised it
                raise
            return Failure(error)
        if self._entries:
            self.stats.recompilations.append(self._what_changed(now, failures, call))
        self._sizes.update(captured.sizes)
        self.stats.cache_misses += 1
        if self._is_caching:
            self._entries.append(entry)
            sharing.offer(entry, captured, call, self.options, self._terms)
        return entry

    def _warm_up(self, call: Invocation) -> None:
        """A backend's tools can get ready on another core while the function is traced."""
        devices = {x.device.type for x in tensors_in((call.args, call.kwargs))}
        if len(devices) == 1 and not (self.options.background or self._entries):
            for backend in self.options.backends:
                if (maker := portable(backend, *devices)) is not None:
                    maker.warm_up()

    def _capture_for_sizes(self, failures: list[Check], call: Invocation) -> Capture | Failure:
        """With symbols for the sizes and the floats that vary, if that can be done."""
        have_varied = any(any(flags) for _, flags in self._sizes.values())
        will_vary = self._arguments_vary or any(map(marked_dims, tensors_in((call.args, call.kwargs))))
        vary_now = any(failure.about_shape or failure.about_float for failure in failures)
        if not (self._symbolic and (will_vary or have_varied or vary_now)):
            return self._capture(call, Symbolic.NOTHING)
        if isinstance(first := self._capture(call, self._symbolic), Capture):
            return first
        first.drop_traceback()
        if any(step.code.startswith(FLOAT_PREFIX) for step in first.guards):  # it had symbols for floats
            if isinstance(second := self._capture(call, Symbolic.SIZES), Capture):
                self._symbolic = Symbolic.SIZES
                self._note_fixed("floats", first)
                return second
            second.drop_traceback()
        if isinstance(fixed := self._capture(call, Symbolic.NOTHING), Capture):
            self._symbolic = Symbolic.NOTHING
            self._note_fixed("sizes", first)
        return fixed

    def _note_fixed(self, what: str, failure: Failure) -> None:
        cause = summary(failure.error)
        self.stats.recompilations.append(f"{what} are fixed from here on, as symbolic ones failed ({cause})")

    def _capture(self, call: Invocation, symbolic: Symbolic) -> Capture | Failure:
        data = self.options.data
        try:
            _tracing.active = True
            return capture(
                *call,
                argument_names=_argument_names(call.fn),
                history=self._sizes,
                symbolic=symbolic,
                arguments_vary=self._arguments_vary,
                policy=self.options.policy,
                autograd=not data.disable_torch_autograd_support,
                record_history=data.debug_options.record_interpreter_history,
                may_return_views=self._family is None,  # the code that calls a part was not written for us
            )
        finally:
            _tracing.active = False


def _argument_names(fn: Any) -> list[str]:
    if isinstance(fn, FxGraph):
        return fn.argument_names
    if getattr(fn, "__code__", None) is MODULE_CALL:
        fn = fn.__self__.forward
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # a built-in without a signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
