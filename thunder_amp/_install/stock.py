"""Handing a function to stock Thunder, at once or when tracing finds that it needs it."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from thunder.core.transform_common import Transform

from thunder_amp._errors import ThunderOnlyError, summary
from thunder_amp._install.options import for_stock
from thunder_amp._install.transforms import raised_by
from thunder_amp._jit import CompiledModule, forward_of, original_of
from thunder_amp._patches.entry import stock_jit
from thunder_amp._torch.dispatch import is_any_autocast_enabled


class StockCastsNotice(Transform):
    """Changes nothing. Thunder compiles anew for each autocast state, so this sees the first call in a region."""

    def __init__(self, name: str, why: str) -> None:
        self.name, self.why, self.has_warned = name, why, False

    def transform_traces_pre_prologue(self, *traces: Any, **_: Any) -> tuple[Any, ...]:
        if is_any_autocast_enabled() and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{self.name} runs on stock Thunder, so its casts under torch.autocast are stock Thunder's, which "
                f"differ from eager's, and it has no weight cache. {self.why}",
                stacklevel=2,
            )
        return traces


def with_notice(options: Mapping[str, Any], name: str, why: str) -> dict[str, Any]:
    """One that is there already stays: `add_transform` passes it on, and all graphs of a backend share one."""
    transforms = list(options.get("transforms") or ())
    notice = next((x for x in transforms if isinstance(x, StockCastsNotice)), StockCastsNotice(name, why))
    return {**options, "transforms": [*(x for x in transforms if x is not notice), notice]}


def compile_on_stock(fn: Any, options: Mapping[str, Any], why: str) -> Any:
    options = with_notice(for_stock(options), getattr(fn, "__qualname__", type(fn).__name__), why)
    if isinstance(fn, torch.fx.GraphModule):
        _ = fn.code  # a part of thunderfx's graph writes its code when first asked, which Thunder cannot interpret
    return stock_jit(fn, **options)


def as_thunder_module(twin: CompiledModule) -> Any:
    """It keeps the options that are ours, so that a transform which cannot go with them is an error."""
    given = forward_of(twin).given
    return stock_jit(original_of(twin), **{**given, **for_stock(given)})


def with_stock_in_reserve(ours: Any, fn: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """`ours`, until a call shows that `fn` needs stock Thunder. A trace that fails leaves no effect behind."""
    current = ours

    @functools.wraps(ours)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        nonlocal current
        if current is not ours or torch.compiler.is_dynamo_compiling():
            return current(*args, **kwargs)
        eager_calls = ours._lc_cs.eager_calls
        try:
            return ours(*args, **kwargs)
        except Exception as error:
            why = _why_stock(error, options)
            if why is None or ours._lc_cs.eager_calls != eager_calls:  # a part of the call has run for real
                raise
        current = compile_on_stock(fn, options, why)
        vars(compiled).update({name: value for name, value in vars(current).items() if name.startswith("_lc_")})
        vars(compiled)["_thunder_amp_compiler"] = None
        return current(*args, **kwargs)

    compiled.__wrapped__ = ours.__wrapped__
    return compiled


def _why_stock(error: Exception, options: Mapping[str, Any]) -> str | None:
    if isinstance(error, ThunderOnlyError):
        return error.cause
    if (transform := raised_by(options.get("transforms") or (), error)) is not None:
        return f"{type(transform).__name__} fails on thunder_amp's traces: {summary(error)}"
    return None
