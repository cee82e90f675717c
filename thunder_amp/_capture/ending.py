"""After the function has returned: decide what the traces take and give."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from thunder_amp._capture.result import OutputKind
from thunder_amp._capture.tensors.fakes import Input
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import USE_DYNAMO, UnsupportedError
from thunder_amp._ir import Named, Number, Op, TensorMeta, Value
from thunder_amp._torch.storage import shares_memory, storage_of
from thunder_amp._torch.tensors import is_view

aten = torch.ops.aten


def is_new_leaf(value: Any) -> bool:
    """For an output: whether the function made it require grad."""
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf and not is_view(value)


class TraceOutputs:
    """The tensors and numbers that the epilogue needs from the forward trace."""

    def __init__(self, recorder: Recorder, variable_of: Callable[[Input], str]) -> None:
        self.fakes: list[Any] = []
        self._recorder, self._variable_of = recorder, variable_of

    def code(self, value: Any) -> str:
        """Code by which the epilogue gets a fake tensor's or a symbolic number's real counterpart."""
        if isinstance(value, torch.Tensor):
            value = self._recorder.fake(value)
            for source in self._recorder.fakes.inputs.values():
                if source.fake is value:
                    return self._variable_of(source)
            if (view := self._view_of_written_input(value)) is not None:
                return view
        elif not isinstance(number := Number.of(value), Number) or number.example is not None:
            return f"({number})"
        code = f"out[{self.index(value)}]"
        if isinstance(value, torch.Tensor) and not value.requires_grad and self._lies_in_trainable_input(value):
            return f"{code}.detach()"  # a view inherits requires_grad, even one made with grad mode off
        return f"{code}.requires_grad_()" if is_new_leaf(value) else code

    def _view_of_written_input(self, fake: torch.Tensor) -> str | None:
        """The trace writes into a clone of such an input, but a view must show the caller's own tensor."""
        for source in self._recorder.fakes.inputs.values():
            if source.has_new_history and shares_memory(source.fake, fake) and fake.dtype is source.fake.dtype:
                base, meta = self._variable_of(source), TensorMeta.of(fake)
                offset = f"{base}.storage_offset() + {Number.of(fake.storage_offset())}"
                detach = "" if fake.requires_grad else ".detach()"
                return f"{base}{detach}.as_strided({meta.shape}, {meta.strides}, {offset})"
        return None

    def _lies_in_trainable_input(self, fake: torch.Tensor) -> bool:
        inputs = self._recorder.fakes.inputs.values()
        return any(x.edge is not None and shares_memory(x.fake, fake) for x in inputs)

    def detached_code(self, value: Any) -> str:
        """For objects that the autograd node will hold: a tensor that held the node in turn would never be freed."""
        code = self.code(value)
        return f"{code}.detach()" if code.startswith("out[") and isinstance(value, torch.Tensor) else code

    def index(self, value: Any) -> int:
        for index, fake in enumerate(self.fakes):
            if fake is value:
                return index
        self.fakes.append(value)
        return len(self.fakes) - 1

    def kinds(self, differentiable: list[bool], taken_again: Collection[int]) -> list[OutputKind]:
        tensors = [
            *(x for index, x in enumerate(self.fakes) if index not in taken_again),
            *(source.fake for source in self._recorder.fakes.inputs.values() if not source.has_new_history),
        ]
        sharing = Counter(storage_of(x) for x in tensors if isinstance(x, torch.Tensor) and x.layout is torch.strided)

        def kind(x: Any, has_gradient: bool) -> OutputKind:
            if not isinstance(x, torch.Tensor):
                return OutputKind.NUMBER
            if not has_gradient:
                return OutputKind.LEAF if is_new_leaf(x) else OutputKind.CONSTANT
            is_alias = x.layout is torch.strided and sharing[storage_of(x)] > 1
            return OutputKind.DIFFERENTIABLE_ALIAS if is_alias else OutputKind.DIFFERENTIABLE

        return [kind(x, flag) for x, flag in zip(self.fakes, differentiable, strict=True)]

    def named(self) -> list[Named]:
        """Their names in the trace. Tensors that differ only in their place in autograd need names that differ."""
        recorder = self._recorder
        taken = {source.value.name for source in recorder.fakes.inputs.values()}
        result = []
        for fake in self.fakes:
            value = recorder.name_of(fake)
            if isinstance(value, Value) and value.name in taken:
                alias = Value(recorder.names.numbered(), value.meta)
                recorder.ops.append(Op.call(aten.detach.default, (value,), alias, views={alias.name: value.name}))
                value = alias
            taken.add(value.name)
            result.append(value)
        return result


def refuse_accumulated_gradients(inputs: Iterable[Input]) -> None:
    for source in inputs:
        if source.fake.is_leaf and source.fake.grad is not None:
            raise UnsupportedError(f"The function accumulates a gradient into {source.path}. {USE_DYNAMO}")


def make_cotangents(recorder: Recorder, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if any(output.layout is not torch.strided for output in outputs):
        raise UnsupportedError("A sparse result needs a gradient, which may come sparse or dense.")
    with recorder.fakes.scratch():
        cotangents = [torch.empty_like(output) for output in outputs]
        for cotangent in cotangents:
            recorder.define(cotangent)
    return cotangents
