"""What thunder_amp raises and warns of when it cannot compile something."""

from collections.abc import Callable
from typing import Any, NoReturn

USE_DYNAMO = 'Move it out of the compiled function, or use torch.compile(fn, backend="thunder_amp"), which allows it.'


class UnsupportedError(RuntimeError):
    """The function does something that a trace cannot reproduce. The message names the line and a way out."""

    @property
    def cause(self) -> str:
        return str(self).removesuffix(USE_DYNAMO).strip()


class UnguardableError(UnsupportedError):
    """Tracing came to a value whose later changes could not be noticed."""


class InputsError(UnsupportedError):
    """A trace cannot serve these inputs, which shows only as it is about to run. Nothing has happened yet."""


class PolicyError(UnsupportedError):
    """A Policy asks for something that cannot be done eagerly either."""


class ThunderOnlyError(UnsupportedError):
    """The function calls something that works only in Thunder's own tracing, and so not eagerly either."""


class FallbackWarning(UserWarning):
    """Some code cannot be traced, and runs eagerly."""


class UnguardedValueWarning(FallbackWarning):
    """Some code runs eagerly because it reads a value whose changes a trace could not notice."""


class CompilationLimitWarning(UserWarning):
    """A function has been compiled as often as allowed, so calls that fit no trace run eagerly."""


def refusal(what: str) -> Callable[..., NoReturn]:
    """Stands in for a function that cannot be traced."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"{what} cannot be traced.")

    return refuse


def value_needed() -> UnsupportedError:
    return UnsupportedError("Control flow or a Python number depends on the values of a tensor.")


def unguardable(what: str) -> UnguardableError:
    return UnguardableError(f"It reads {what}, which cannot be guarded.")


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"
