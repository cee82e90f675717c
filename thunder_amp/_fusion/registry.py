"""The backends that `executors=` can name."""

import difflib
import functools
from collections.abc import Sequence
from typing import Any

import thunder

from thunder_amp._fusion.backend import Backend

_BACKENDS: dict[str, Backend] = {}
_DEFAULTS: list[Backend] = []
_THUNDERS_NAMES = dict.fromkeys(("torchcompile", "torchcompile_cat", "torchcompile_xentropy"), "inductor")
# Ops that no backend fuses go to torch, which picks its own attention and cuDNN kernels.
_TORCH = ("torch", "python", "sdpa", "cudnn")


def register(backend: Backend, *, by_default: bool = True) -> None:
    """Make a backend known to `executors=`. Those registered first are preferred."""
    _BACKENDS[_name(backend)] = backend
    if by_default:
        _DEFAULTS.append(backend)


@functools.cache
def thunder_executor(name: str) -> thunder.extend.Executor:
    """What stands for a backend in a trace's symbols and in `compile_data`."""
    return thunder.extend.Executor(name)


def is_ours_alone(executor: Any) -> bool:
    """Whether this name or executor stands for a backend, and would mean nothing to stock Thunder."""
    if isinstance(executor, str):
        return _name(executor) in _BACKENDS and thunder.extend.get_executor(executor) is None
    return any(executor is thunder_executor(backend.name) for backend in _BACKENDS.values())


def _name(executor: Any) -> str:
    name = str(getattr(executor, "name", executor)).strip().lower()
    return _THUNDERS_NAMES.get(name, name)


def is_known(executor: Any) -> bool:
    """Whether this name, or this executor of Thunder's, stands for a backend or for torch."""
    return _name(executor) in (*_BACKENDS, *_TORCH)


def choose(executors: Sequence[Any] | None) -> tuple[Backend, ...]:
    """The backends for `executors=`, first choice first."""
    if executors is None:
        return tuple(_DEFAULTS)
    if isinstance(executors, str) or not isinstance(executors, Sequence):
        raise TypeError(f"executors must be a list, such as ['torch'], not {executors!r}")
    names = list(map(_name, executors))
    for name in names:
        if not is_known(name):
            near = difflib.get_close_matches(name, [*_BACKENDS, "torch"], n=1)
            hint = f" (did you mean {near[0]!r}?)" if near else ""
            raise ValueError(
                f"thunder_amp has no executor {name!r}{hint}. Its traces "
                f"hold ATen ops, which {', '.join(map(repr, _BACKENDS))} and 'torch' can run."
            )
    return tuple(_BACKENDS[name] for name in dict.fromkeys(names) if name in _BACKENDS)
