"""Values for nvFuser's fusions, from nvFuser's own expression evaluator.

A fusion is still segmented, scheduled, compiled and launched. Python can reach the evaluator only through
nvFuser's validation, which compares its results with the kernel's; that comparison is where they are taken.
"""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cuda.standin import values
from tests.cuda.standin.memory import on_host, write

aten = torch.ops.aten


class _KeepExpected(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.expected: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.allclose.default, aten.equal.default):
            self.expected.append(args[0])
            return True
        return op(*args, **(kwargs or {}))


@contextmanager
def evaluated() -> Iterator[None]:
    if importlib.util.find_spec("nvfuser_direct") is None:
        yield
        return
    import nvfuser_direct as nvfuser

    launch = nvfuser.FusionDefinition.execute
    lock = threading.Lock()

    def execute(definition: Any, inputs: Any, **options: Any) -> Any:
        outputs = launch(definition, inputs, **options)
        if values.are_computed():
            with lock, torch.no_grad(), torch._C._DisableAutocast():
                with _KeepExpected() as mode:
                    nvfuser.validate_with_auto_inferred_outputs(definition.fusion, outputs, inputs)
                for output, value in zip(outputs, mode.expected, strict=True):
                    write(output, on_host(value) if value.is_cuda else value)
        return outputs

    with mock.patch.object(nvfuser.FusionDefinition, "execute", execute):
        yield
