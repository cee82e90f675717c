"""Values for nvFuser's fusions, from nvFuser's own expression evaluator.

A fusion is still segmented, scheduled, compiled and launched. Python can reach the evaluator only through
nvFuser's validation, which compares its results with the kernel's; that comparison is where they are taken.

The evaluator lacks some elementwise operators, `log` and `sqrt` among them. A fusion that has one is evaluated
as a twin in which the operator is spelled `pow(x, code)`, and torch answers when the evaluator calls that.
"""

import importlib.util
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tests.cuda.standin import values
from tests.cuda.standin.memory import on_host, write

aten = torch.ops.aten

_UNARY = "acos acosh asin asinh atan atanh cosh erfc exp2 expm1 floor lgamma log log10 log1p log2 round sinh sqrt trunc"
_BINARY = "atan2 fmod maximum minimum bitwise_and bitwise_or bitwise_xor"
_CODES = {name: 1e9 + i for i, name in enumerate([*_UNARY.split(), *_BINARY.split(), "bitwise_not"])}
_NAMES = {code: name for name, code in _CODES.items()}


class _Evaluation(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.expected: list[Tensor] = []
        self.waiting: dict[int, tuple[str, Tensor]] = {}  # binary operators that have their first operand

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.allclose.default, aten.equal.default):
            self.expected.append(args[0])
            return True
        if op.overloadpacket is aten.pow:
            if id(args[0]) in self.waiting:
                name, a = self.waiting.pop(id(args[0]))
                b = torch.as_tensor(args[1], dtype=a.dtype, device=a.device)
                return getattr(torch, name)(*((a.long(), b.long()) if "bitwise" in name else (a, b))).double()
            if isinstance(args[1], float) and args[1] in _NAMES:
                name = _NAMES[args[1]]
                if name in _BINARY.split():
                    first = args[0].clone()
                    self.waiting[id(first)] = name, first
                    return first
                return -1 - args[0] if name == "bitwise_not" else getattr(torch, name)(args[0])
        return op(*args, **(kwargs or {}))


def _recorded(name: str, function: Callable[..., Any], calls: list[Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        calls.append((name, args, kwargs, result))
        return result

    return call


class _RecordedOps:
    """Stands for `FusionDefinition.ops`, and keeps each call."""

    def __init__(self, ops: Any, calls: list[Any]) -> None:
        self._ops, self._calls = ops, calls

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _recorded(name, getattr(self._ops, name), self._calls)


def _twin(nvfuser: Any, calls: list[Any]) -> Any:
    ops, double = nvfuser.ops, nvfuser.DataType.Double

    def coded(name: str, dtype: Any, *operands: Any) -> Any:
        if name == "bitwise_not" and dtype == nvfuser.DataType.Bool:
            return ops.eq(operands[0], twin.define_scalar(False))
        shape = next(x for x in operands if x.is_tensor()).shape()
        first, *rest = (ops.cast(x, double) if x.is_tensor() else ops.full(shape, x, double) for x in operands)
        result = ops.pow(first, twin.define_scalar(_CODES[name]))
        return ops.cast(ops.pow(result, *rest) if rest else result, dtype)

    twins: dict[int, Any] = {}
    with nvfuser.FusionDefinition() as twin:
        for name, args, kwargs, result in calls:
            args, kwargs = tree_map(lambda x: twins.get(id(x), x), (args, kwargs))
            if name in _CODES:
                twins[id(result)] = coded(name, result.dtype(), *args)
            elif result is None:
                twin.add_output(*args, **kwargs)
            else:
                twins[id(result)] = getattr(twin if name.startswith("define_") else ops, name)(*args, **kwargs)
    return twin


@contextmanager
def evaluated() -> Iterator[None]:
    if importlib.util.find_spec("nvfuser_direct") is None:
        yield
        return
    import nvfuser_direct as nvfuser

    definition_type, cache_type = nvfuser.FusionDefinition, nvfuser.FusionExecutorCache
    initialise, launch = definition_type.__init__, cache_type.execute
    lock = threading.Lock()
    definitions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the ids of their caches

    def __init__(self: Any) -> None:
        initialise(self)
        self.calls = []
        self.ops = _RecordedOps(self.ops, self.calls)
        for name in ("define_tensor", "define_scalar", "add_output"):
            setattr(self, name, _recorded(name, getattr(self, name), self.calls))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if isinstance(value, cache_type):
            definitions[id(value)] = self

    def execute(cache: Any, inputs: Any, **options: Any) -> Any:
        with lock:
            outputs = launch(cache, inputs, **options)
            if values.are_computed():
                own = definitions[id(cache)]
                source = _twin(nvfuser, own.calls) if any(call[0] in _CODES for call in own.calls) else own
                with torch.no_grad(), torch._C._DisableAutocast():
                    with _Evaluation() as evaluation:
                        nvfuser.validate_with_auto_inferred_outputs(source.fusion, outputs, inputs)
                    for output, value in zip(outputs, evaluation.expected, strict=True):
                        write(output, on_host(value) if value.is_cuda else value)
        return outputs

    with mock.patch.multiple(definition_type, __init__=__init__, __setattr__=__setattr__):
        with mock.patch.object(cache_type, "execute", execute):
            yield
