"""Which backend, if any, fuses a given op."""

import functools
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from thunder_amp._fusion.backend import Backend
from thunder_amp._fusion.fusible import PRODUCTS
from thunder_amp._ir import FLOAT_PREFIX, Number, Op, Value, map_leaves
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.tracing import FakeTensorMode
from thunder_amp._unobserved import plain_tensors

aten = torch.ops.aten

# Torch converts a number that these take to the dtype of their result, and raises an error if it does not fit.
_CONVERTING = {aten.masked_fill, aten.full, aten.full_like, aten.constant_pad_nd}
_CONVERTING |= {aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh}


def _overflows(op: Op) -> bool:
    """As `masked_fill(mask, -1e9)` does in float16. A generated kernel would go on with an infinity."""
    if getattr(op.target, "overloadpacket", None) not in _CONVERTING or not op.output.meta.dtype.is_floating_point:
        return False
    largest = torch.finfo(op.output.meta.dtype).max
    return any(type(x) in (int, float) and largest < abs(x) < math.inf for x in op.args)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Selector:
    """Answers for the ops of one compilation."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends
        self._fake_mode = FakeTensorMode()
        self._answers: dict[Hashable, bool] = {}

    def _for_device(self, device_type: str) -> Backend | None:
        candidates = [backend for backend in self._backends if backend.serves(device_type)]
        reasons = {backend: backend.unavailable(device_type) for backend in candidates}
        chosen = next((backend for backend in candidates if reasons[backend] is None), None)
        if chosen is None and candidates:
            _warn_once(f"thunder_amp runs {device_type} ops unfused: {'; '.join(map(str, reasons.values()))}")
        elif chosen is not None and chosen is not candidates[0] and candidates[0].is_broken():
            _warn_once(f"thunder_amp fuses {device_type} ops with {chosen.prefix}: {reasons[candidates[0]]}")
        return chosen

    def __call__(self, op: Op) -> Backend | None:
        if not isinstance(op.target, OpOverload) or op.mutates or op.keep or not self._backends or _overflows(op):
            return None
        metas = [x.meta for x in op.tensors]
        numbers = [x for x in (*op.inputs, *op.outputs) if isinstance(x, Number)]
        numbers += [number for meta in metas for number in meta.numbers]
        if any(number.example is None for number in numbers):
            return None
        if any(symbol.startswith(FLOAT_PREFIX) for number in numbers for symbol in number.symbols):
            return None  # torch's own kernel rounds such a number as eager does, whatever its value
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
        return value.meta.example()
    return value.example if isinstance(value, Number) else value
