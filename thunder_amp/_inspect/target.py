"""What is behind something that the user hands to a report, whichever way it was compiled."""

from collections.abc import Mapping
from typing import Any

import torch

from thunder_amp._capture import uncompiled
from thunder_amp._dynamo import compilers_of, options_of
from thunder_amp._jit.compiler import Compiler
from thunder_amp._jit.function import compiler_of
from thunder_amp._jit.module import original_of
from thunder_amp._torch.dynamo import OptimizedModule


def last_compilers(model: Any, prefix: str = "") -> list[tuple[str, Compiler]]:
    """The compilers of `model`, or else of its compiled parts, each with the path of the module that it compiled."""
    found = compilers_of(model) or list(filter(None, [compiler_of(model)]))
    if found or not isinstance(model, torch.nn.Module):
        return [(prefix, compiler) for compiler in found]
    children = ((f"{prefix}.{name}".lstrip("."), child) for name, child in model.named_children())
    return [pair for path, child in children for pair in last_compilers(child, path)]


def given_options(model: Any) -> Mapping[str, Any] | None:
    """The options that `model` was compiled with. None if it is not compiled as a whole."""
    options = options_of(model)
    if options is None and (compiler := compiler_of(model)) is not None:
        return compiler.options.given
    return options


def plain(model: Any) -> Any:
    """What was compiled."""
    if isinstance(model, OptimizedModule):
        return plain(model._orig_mod)
    if isinstance(model, torch.nn.Module):
        return original_of(model)
    original = uncompiled(model)
    return model if original is None else plain(original)
