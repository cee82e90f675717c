"""What is behind something that the user hands to a report, whichever way it was compiled."""

from collections.abc import Mapping
from typing import Any

import torch

from thunder_amp._capture import uncompiled
from thunder_amp._dynamo import compilers_of, options_of
from thunder_amp._jit import CompiledModule, Compiler, compiler_of, forward_of, original_of
from thunder_amp._paths import join_paths
from thunder_amp._torch.dynamo import OptimizedModule
from thunder_amp._torch.modules import wrapped_by_dynamo


def last_compilers(model: Any, prefix: str = "") -> list[tuple[str, Compiler]]:
    """The compilers of `model`, or else of its compiled parts, each with the path of the module that it compiled."""
    found = compilers_of(model) or list(filter(None, [compiler_of(model)]))
    if found or not isinstance(model, torch.nn.Module):
        return [(prefix, compiler) for compiler in found]
    children = ((join_paths(prefix, name), child) for name, child in model.named_children())
    return [pair for path, child in children for pair in last_compilers(child, path)]


def given_options(model: Any) -> Mapping[str, Any] | None:
    """The options that `model` was compiled with. None if it is not compiled as a whole."""
    if isinstance(model, CompiledModule):  # its compiler may be that of just one part
        return forward_of(model).given
    options = options_of(model)
    if options is None and (compiler := compiler_of(model)) is not None:
        return compiler.options.given
    return options


def compiled_parts(model: Any) -> list[torch.nn.Module]:
    """The modules in it that are compiled, whether or not they have run."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [module for module in modules if given_options(module) is not None]


def plain(model: Any) -> Any:
    """What was compiled."""
    if isinstance(model, OptimizedModule):
        return plain(wrapped_by_dynamo(model))
    if isinstance(model, torch.nn.Module):
        return original_of(model)
    original = uncompiled(model)
    return model if original is None else plain(original)


def settle(model: Any) -> None:
    """A compiled module's first call may compile its sharded parts in place. A report would undo that with the rest."""
    for module in compiled_parts(model):
        if isinstance(module, CompiledModule) and not forward_of(module).is_settled:
            forward_of(module).settle()
