"""Which backend, if any, fuses a given op."""

import difflib
import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import thunder
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from thunder_amp._ir import Number, Op, Value, map_leaves
from thunder_amp._state import plain_tensors
from thunder_amp.executors._backend import Backend
from thunder_amp.executors.inductor import PRODUCTS, Inductor
from thunder_amp.executors.nvfuser import NvFuser, is_installed

_BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (NvFuser(), Inductor())}
_THUNDERS_NAMES = dict.fromkeys(("torchcompile", "torchcompile_cat", "torchcompile_xentropy"), "inductor")
# Ops that no backend fuses go to torch, which picks its own attention and cuDNN kernels.
_TORCH = ("torch", "python", "sdpa", "cudnn")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@functools.cache
def thunder_executor(name: str) -> thunder.extend.Executor:
    """What stands for a backend in a trace's symbols and in `compile_data`."""
    return thunder.extend.Executor(name)


def choose(executors: Sequence[Any] | None) -> tuple[Backend, ...]:
    """The backends for `executors=`, first choice first."""
    if executors is None:
        return tuple(_BACKENDS.values())
    if isinstance(executors, str) or not isinstance(executors, Sequence):
        raise TypeError(f"executors must be a list, such as ['torch'], not {executors!r}")
    names = [getattr(executor, "name", executor) for executor in executors]
    names = [_THUNDERS_NAMES.get(name, name) for name in names]
    for name in names:
        if name not in (*_BACKENDS, *_TORCH):
            near = difflib.get_close_matches(str(name), [*_BACKENDS, "torch"], n=1)
            raise ValueError(
                f"thunder_amp has no executor {name!r}{f' (did you mean {near[0]!r}?)' if near else ''}. Its traces "
                f"hold ATen ops, which {', '.join(map(repr, _BACKENDS))} and 'torch' can run."
            )
    return tuple(_BACKENDS[name] for name in dict.fromkeys(names) if name in _BACKENDS)


class Selector:
    """Answers for the ops of one compilation."""

    def __init__(self, backends: Sequence[Backend], unreadable: set[str]) -> None:
        """No kernel may read the `unreadable` inputs: taking a cached weight's address counts as writing to it."""
        self._backends, self.unreadable = backends, unreadable
        self.tunes_cpu = any(isinstance(backend, Inductor) for backend in backends)
        self._fake_mode = FakeTensorMode()
        self._answers: dict[Hashable, bool] = {}

    def _for_device(self, device_type: str) -> Backend | None:
        reasons: list[str] = []
        for backend in self._backends:
            if (reason := backend.unavailable(device_type)) is None:
                if reasons and device_type == "cuda" and isinstance(backend, Inductor) and is_installed():
                    _warn_once(f"thunder_amp fuses CUDA ops with Inductor: {reasons[0]}")
                return backend
            reasons.append(reason)
        if reasons and device_type != "meta" and (device_type == "cuda" or isinstance(self._backends[-1], Inductor)):
            relevant = reasons if device_type == "cuda" else reasons[-1:]
            _warn_once(f"thunder_amp runs {device_type} ops unfused: {'; '.join(relevant)}")
        return None

    def __call__(self, op: Op) -> Backend | None:
        if not isinstance(op.target, torch._ops.OpOverload) or op.mutates or op.keep or not self._backends:
            return None
        metas = [x.meta for x in op.tensors]
        numbers = [x for x in (*op.inputs, *op.outputs) if isinstance(x, Number)] + [
            n for meta in metas for n in meta.numbers
        ]
        if any(number.example is None for number in numbers) or not self.unreadable.isdisjoint(op.reads):
            return None
        if numbers and op.target in PRODUCTS:  # whether a product is worth fusing depends on its sizes
            return None
        if len({meta.device for meta in metas}) != 1 or not all(meta.strided and meta.numel for meta in metas):
            return None
        backend = self._for_device(metas[0].device.type)
        return backend if backend is not None and self._supports(backend, op) else None

    def _supports(self, backend: Backend, op: Op) -> bool:
        key = op.target, str(map_leaves(lambda x: x.meta if isinstance(x, Value) else x, op.operator_arguments))
        if key not in self._answers:
            with plain_tensors(), self._fake_mode:
                args, kwargs = map_leaves(_example, op.operator_arguments)
                self._answers[key] = backend.supports(op.target, args, kwargs)  # type: ignore[arg-type]
        return self._answers[key]


def _example(value: Any) -> Any:
    if isinstance(value, Value):
        meta = value.meta
        return torch.empty_strided(
            meta.example_shape, list(map(_example, meta.strides)), dtype=meta.dtype, device=meta.device
        )
    return value.example if isinstance(value, Number) else value
