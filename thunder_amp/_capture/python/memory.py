"""Lookasides for questions about a tensor's memory, in which the fake of an input differs from the input."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thunder_amp._capture.python.attributes import of_memory
from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError, unguardable
from thunder_amp._torch.tensors import is_view
from thunder_amp._unobserved import plain_tensors

Tensor = torch.Tensor

_GUARDABLE = (Tensor.is_shared, Tensor.is_pinned, Tensor.is_inference, is_view, Tensor.storage_offset)
_UNGUARDABLE = (Tensor.untyped_storage, Tensor.storage, Tensor.is_set_to)


class MemoryQuestions:
    def __init__(self, machine: Machine, recorder: Recorder) -> None:
        self._call, self._guards, self._recorder = machine.call, machine.guards, recorder

    def table(self) -> dict[Any, Lookaside]:
        return {
            of_memory: self._attribute,
            torch.from_dlpack: self._from_dlpack,
            **{fn: functools.partial(self._ask, fn) for fn in _GUARDABLE},
            **{fn: functools.partial(self._refuse, fn.__name__) for fn in _UNGUARDABLE},
        }

    def _ask(self, fn: Callable[..., Any], tensor: Tensor) -> Any:
        if (source := self._guards.source(tensor)) is not None:
            with plain_tensors():
                answer = fn(tensor)
            call = f"{fn.__name__}()"
            return self._guards.read(f"{source.variable}.{call}", answer, f"{source.path}.{call}")
        if fn is Tensor.storage_offset:
            self._recorder.require_no_offset(tensor)
        elif self._recorder.fakes.inputs_under(tensor):
            self._refuse(fn.__name__)
        return fn(tensor)

    def _from_dlpack(self, exporter: Any, **options: Any) -> Any:
        if isinstance(exporter, np.ndarray) and not options:
            return self._call(torch.from_numpy, exporter)
        if not isinstance(exporter, Tensor) or options or exporter.requires_grad or exporter.is_conj():
            raise UnsupportedError("This use of from_dlpack cannot be traced.")
        return exporter.detach()

    def _attribute(self, tensor: Tensor, name: str) -> Any:
        if self._recorder.fakes.inputs_under(self._recorder.fake(tensor)):
            self._refuse(name)
        return getattr(tensor, name)

    def _refuse(self, name: str, *_: Any) -> None:
        raise unguardable(f"a tensor's {name}")
