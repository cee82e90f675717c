"""Which Python functions run as they are, unwatched. All others are interpreted."""

import functools
from types import FunctionType
from typing import Any

# Their results depend on their arguments alone, or, for logging and warnings, matter to no result.
_NATIVE = (
    *("abc", "enum", "inspect", "linecache", "logging", "re", "string", "textwrap", "threading", "traceback"),
    *("typing", "typing_extensions", "warnings", "weakref", "_weakrefset", "importlib", "_frozen_importlib"),
    *("posixpath", "ntpath", "pathlib", "fractions", "decimal", "numbers", "json", "packaging"),
    *("numpy", "scipy", "sympy", "thunder_amp", "torch"),
)
# The parts of torch that hold or call the user's code and state.
_INTERPRETED = (
    *("torch.nn.modules", "torch.nn.utils", "torch.nn.parallel", "torch.distributions", "torch.ao"),
    *("torch.utils._pytree", "torch.utils._contextlib", "torch.utils.hooks", "torch.utils.checkpoint"),
    *("torch.distributed.algorithms._checkpoint", "torch.fx.graph_module", "torch.optim"),
    "torch._functorch.functional_call",
    "thunder_amp._capture.python.polyfills",
    "thunder_amp._inspect.locate",  # its hooks are traced with the model
    "thunder_amp._jit.twin",
)


def within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


@functools.cache
def _is_native_module(module: str) -> bool:
    return within(module, _NATIVE) and not within(module, _INTERPRETED)


def home(function: FunctionType) -> str:
    """The module whose code it is; `functools.wraps` overwrites `__module__`."""
    return str(function.__globals__.get("__name__", ""))


def is_interpreted_class(kind: type) -> bool:
    return kind.__new__ is object.__new__ and not _is_native_module(kind.__module__)


def is_interpreted(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    # A decorator of torch's, such as autocast or no_grad, is interpreted for the sake of what it wraps.
    return not _is_native_module(home(function)) or is_interpreted(function.__dict__.get("__wrapped__"))
