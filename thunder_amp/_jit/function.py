"""A compiled function."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture import ORIGINAL
from thunder_amp._jit.compiler import Compiler


def wrap(compiler: Compiler, like: Callable[..., Any], target: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """A function with the signature of `like` that runs `target()` compiled."""
    run, is_dynamo_compiling = compiler.run, torch.compiler.is_dynamo_compiling
    run_outside_dynamo = torch.compiler.disable(run)

    @functools.wraps(like, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return (run_outside_dynamo if is_dynamo_compiling() else run)(target(), args, kwargs)

    options = compiler.options
    vars(compiled).update(
        {
            ORIGINAL: target,
            "_lc_cd": options.data,
            "_lc_cs": compiler.stats,
            "_lc_transforms": list(options.transforms),
        },
        _thunder_amp_compiler=compiler,
    )
    return compiled


def compiler_of(compiled: Any) -> Compiler | None:
    """The compiler behind a compiled function or module."""
    return getattr(compiled, "_thunder_amp_compiler", None)
