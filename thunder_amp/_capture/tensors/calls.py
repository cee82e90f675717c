"""Groups the recorded ops by the torch call that made them, with its autocast state and the casts that it wants."""

import bisect
import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from thunder_amp._capture.tensors import opaque, reentrant, special
from thunder_amp._capture.tensors.fakes import OP_FAILURES
from thunder_amp._capture.tensors.host import Host
from thunder_amp._capture.tensors.overrides import autocast_devices, is_overridable, refusal_to_write, run_overridden
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._capture.tensors.wishes import AutocastWishes, TorchCall
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Number, Op, Rule, Site, Value, leaves, map_leaves, substitute, tensors_in
from thunder_amp._policy import Override, Policy, resolve
from thunder_amp._spellings import CONVERSIONS
from thunder_amp._state import DEVICE_TYPES, AutocastState, autocast_cache
from thunder_amp._torch.autograd import is_functorch_wrapper, next_node_number, number_of, running_node
from thunder_amp._torch.dispatch import (
    DispatchKey,
    is_any_autocast_enabled,
    is_key_included,
    no_autocast,
)
from thunder_amp._torch.flags import Flags, is_setter, under_flags

CallSite = tuple[str | None, int | None, str]  # a file, a line, and the name of a call on it
_PYTHON_KERNELS = DispatchKey.PythonDispatcher


def call_name(fn: Callable[..., Any]) -> str:
    name = getattr(fn, "__name__", "call")
    if name in ("__get__", "__set__"):  # a property
        name = getattr(getattr(fn, "__self__", None), "__name__", "attribute")
    return re.sub(r"\W", "_", name.strip("_") if name.startswith("__") else name)


def call_site(site: Site, call: str) -> CallSite:
    return site.filename, site.line, call


@contextlib.contextmanager
def _recordable() -> Iterator[None]:
    """Make torch spell out all that it does for one call."""
    # Each use gets a cast of its own, so that a reused weight's gradient is summed in float32.
    with autocast_cache(False):
        if torch.is_inference_mode_enabled():  # it would hand us composite ops whole
            with torch.inference_mode(False), torch.no_grad():
                yield
        else:
            yield


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder, host: Host, policy: Policy | None, opaque_at: Collection[CallSite]) -> None:
        """The calls `opaque_at` these places are not tried on fakes, which could not follow their backward."""
        super().__init__()
        self.recorder, self.host, self.policy = recorder, host, policy
        self.in_backward = False
        self._opaque_at = opaque_at
        self._default_dtype = torch.get_default_dtype()
        self._current: Site | None = None
        self._wishes = AutocastWishes(recorder)
        self._sites: list[tuple[int, Site]] = []  # by the number of the first autograd node that the call made

    def site(self) -> Site:
        if self._current is not None:
            return self._current
        if self.in_backward and (node := running_node()) is not None:
            return self.site_of(node) or self.host.site()
        return self.host.site()

    def site_of(self, node: torch.autograd.graph.Node) -> Site | None:
        """The call that made an autograd node."""
        index = bisect.bisect_right(self._sites, number_of(node), key=lambda entry: entry[0]) - 1
        return self._sites[index][1] if index >= 0 else None

    def __torch_function__(self, fn: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (handler := special.HANDLERS.get(fn)) is not None:
            try:
                return handler(self.host, fn, *args, **kwargs)
            except UnsupportedError as error:
                self.host.note_failure(error)  # C code such as `torch.Size` swallows it, or raises another
                raise
        for kind in types:
            if not issubclass(kind, torch.Tensor):
                raise UnsupportedError(f"{call_name(fn)} gets a {kind.__name__}, which has torch functions of its own.")
        if not tensors_in((args, kwargs)) and is_setter(fn):
            return fn(*args, **kwargs)
        reals = {id(self.recorder.fake(x)): x for x in tensors_in((args, kwargs))}
        args, kwargs = substitute(self.recorder.fake, args), substitute(self.recorder.fake, kwargs)
        result = self._record(fn, args, kwargs)
        # An in-place op returns the very tensor that it was given.
        return reals.get(id(result), result)

    def _record(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        state = AutocastState.read() if is_any_autocast_enabled() else None
        site = replace(self.site() if self.in_backward else self.host.site(), call=call_name(fn), autocast=state)
        first_node = next_node_number()
        shown = [x for x in args if _is_shown(x)], {key: x for key, x in kwargs.items() if _is_shown(x)}
        named_args, named_kwargs = map_leaves(self.recorder.name_of, shown)
        self._current, self.recorder.autocast = site, state
        try:
            with self.recorder.collecting() as ops, _recordable():
                override = self._override(fn, args, kwargs)
                result = self._run_overridden(fn, args, kwargs, override) if override else self._run(fn, args, kwargs)
        except BaseException:
            self.recorder.ops += ops  # a checkpoint ends its recomputation by raising
            raise
        finally:
            self._current = self.recorder.autocast = None
        if ops:
            self._check_default_dtype(result)
            site = self._with_rule(site, TorchCall(fn, args, kwargs), result, ops, override)
            for op in ops:
                op.at(site)
            output = [self.recorder.name_of(x) for x in tensors_in(result)]
            output = output[0] if len(output) == 1 else output
            self.recorder.ops.append(
                Op.call(None, named_args, output, named_kwargs, name=site.call, site=site, subsymbols=ops)
            )
            if not self.in_backward:
                self._sites.append((first_node, site))
                self.host.note_call(ops)
        return result

    def _check_default_dtype(self, result: Any) -> None:
        """The trace runs with the caller's, so a tensor that got its dtype from another would come out wrong."""
        if (default := torch.get_default_dtype()) is not self._default_dtype:
            if any(x.dtype.to_real() is default for x in tensors_in(result)):
                raise UnsupportedError("A tensor is made under a default dtype that the function has set itself.")

    def _override(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Override | None:
        paths = self.host.paths()
        if not (self.policy or paths.policies) or not is_overridable(fn, kwargs):
            return None
        return resolve(self.policy, fn, self.host.modules(), paths) if autocast_devices((args, kwargs)) else None

    def _run(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        has_failed = self._opaque_at and call_site(self.host.site(), call_name(fn)) in self._opaque_at
        if has_failed or (opaque.always(fn) and self.recorder.fakes.have_values):
            return self._opaque(fn, args, kwargs)
        try:
            result = special.evaluate(self.host, fn, args, kwargs)
        except UnsupportedError:
            raise
        except OP_FAILURES as error:
            self.recorder.ops.clear()
            if "at::autocast::prioritize" in str(error):  # eager cannot join float16 tensors in a bfloat16 region
                with no_autocast():
                    return fn(*args, **kwargs)
            # Python composites may round otherwise than eager's, so they are the second choice.
            if self.recorder.fakes.symbols and not is_key_included(_PYTHON_KERNELS):
                with self.recorder.fakes.python_kernels():
                    return self._run(fn, args, kwargs)
            return self._opaque(fn, args, kwargs, error)
        ops = self.recorder.ops
        hides_casts = any(map(reentrant.hides_casts, ops)) and autocast_devices((args, kwargs))
        needs_own_flags = any(map(opaque.reads_flags, ops)) and self._own_flags(args, kwargs)
        if (hides_casts or needs_own_flags) and self.recorder.fakes.have_values:
            self.recorder.ops.clear()
            return self._opaque(fn, args, kwargs)
        return result

    def _own_flags(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Flags | None:
        return self.host.own_flags({x.device.type for x in tensors_in((args, kwargs))})

    def _opaque(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: Exception | None = None) -> Any:
        flags = self._own_flags(args, kwargs)
        run = fn if flags is None else under_flags(flags)(fn)
        return opaque.record(self.recorder, call_name(fn), run, args, kwargs, cause)

    def _run_overridden(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], override: Override) -> Any:
        def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            casts = {op.output.name for op in self.recorder.ops if op.is_cast}
            outer = self.recorder.ops
            with self.recorder.collecting() as ops:  # a call that turns out opaque forgets its ops, but not the casts
                try:
                    result = self._run(fn, args, kwargs)
                finally:
                    outer += ops
            if any(casts.intersection(op.mutates) for op in ops):
                raise refusal_to_write(override)
            return result

        return run_overridden(run, args, kwargs, override, autocast_devices((args, kwargs)), self.recorder.ops.clear)

    def _with_rule(self, site: Site, call: TorchCall, result: Any, ops: list[Op], override: Override | None) -> Site:
        """Leave autocast's casts among `ops` as no more than wanted, and say which rule decided."""
        if not autocast_devices((call.args, call.kwargs)):
            elsewhere = any(map(torch.is_autocast_enabled, DEVICE_TYPES))
            return replace(site, rule=Rule.OTHER_DEVICE if elsewhere else Rule.DISABLED)
        is_forced = override is not None and override.forced and not all(op.is_view for op in ops)
        is_affected = site.call not in CONVERSIONS and self._wishes.mark(call, result, ops)
        if override is not None and (is_forced or is_affected):
            return replace(site, rule=Rule.OVERRIDE, override=override.key)
        return replace(site, rule=Rule.AUTOCAST) if is_affected else site


def _is_shown(tree: Any) -> bool:
    """Whether an argument is worth showing in the printed call."""
    shown = (torch.Tensor, int, float, str, torch.dtype, torch.device, torch.SymInt, type(None), Value, Number)
    return all(
        isinstance(x, shown) and not (isinstance(x, torch.Tensor) and is_functorch_wrapper(x)) for x in leaves(tree)
    )
