"""Remembers why a call could not be traced, and which other calls would go the same way."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from thunder_amp._capture import Failure, GuardStep
from thunder_amp._errors import FallbackWarning, UnguardableError, UnguardedValueWarning, UnsupportedError, summary
from thunder_amp._ir import Site


@dataclass(frozen=True)
class Reason:
    """Why some code runs eagerly."""

    cause: str
    site: Site = Site()
    warning: type[Warning] = FallbackWarning
    # The outermost modules that tracing had come to, by path.
    modules: tuple[tuple[str, weakref.ref[torch.nn.Module]], ...] = ()

    @classmethod
    def of(cls, failure: Failure) -> "Reason":
        error = failure.error
        cause = error.cause if isinstance(error, UnsupportedError) else f"Tracing failed with {summary(error)}"
        warning = UnguardedValueWarning if isinstance(error, UnguardableError) else FallbackWarning
        return cls(cause, failure.site, warning, tuple((path, weakref.ref(x)) for path, x in failure.modules.items()))

    @property
    def key(self) -> Hashable:
        """The same for one line, whichever module it runs in."""
        return self.cause if self.site.filename is None else (self.site.filename, self.site.line)


class Refusal:
    """It has the guards of all that was read before the failure, so a call that takes another path is still traced."""

    def __init__(self, failure: Failure, modes: tuple[Hashable, ...], earlier: "Refusal | None") -> None:
        """What differs from an `earlier` failure at the same place does not matter to it, and is not guarded."""
        self.modes, self.reason = modes, Reason.of(failure)
        self._steps: list[GuardStep] = failure.guards
        if earlier is not None:
            shared = set(earlier._steps)
            self._steps = [step for step in self._steps if step.check is None or step in shared]
        lines = [f"if not ({step.code}): return False" if step.check else step.code for step in self._steps]
        namespace = {**SYMPY_INTERP, **failure.constants}
        exec("\n  ".join(["def fits(fn, args, kwargs):", *lines, "return True"]), namespace)
        self._fits = namespace.pop("fits")

    def fits(self, *call: Any) -> bool:
        try:
            return bool(self._fits(*call))
        except Exception:  # something that was read is gone
            return False
