"""Tells the casts that autocast wants from a call's own, by making the call again with autocast off."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_amp._capture.tensors.fakes import OP_FAILURES
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._ir import Op, dtypes_in, leaves, substitute
from thunder_amp._torch.dispatch import TorchDispatchMode


class TorchCall(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class _Baseline(NamedTuple):
    """What a call does without autocast."""

    casts: Counter[tuple[torch.dtype, torch.dtype]]  # from, to
    returned: list[torch.dtype]


class _CastCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.casts: Counter[tuple[torch.dtype, torch.dtype]] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten._to_copy.default and isinstance(args[0], torch.Tensor):
            self.casts[args[0].dtype, result.dtype] += 1
        return result


class AutocastWishes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._baselines: dict[Hashable, _Baseline | None] = {}

    def mark(self, call: TorchCall, result: Any, ops: list[Op]) -> bool:
        """Turn autocast's casts among the call's `ops` into wanted ones. Says whether autocast changed anything."""
        casts = [op for op in ops if op.is_float_cast]
        given, returned = dtypes_in((call.args, call.kwargs)), dtypes_in(result)
        if not casts and all(dtype in given for dtype in returned if dtype.is_floating_point):
            return False
        baseline = self._baseline(call)
        own_casts = Counter() if baseline is None else baseline.casts.copy()
        is_affected = baseline is None or baseline.returned != returned
        for op in reversed(casts):  # autocast's casts come before the op's own
            key = op.args[0].meta.dtype, op.output.meta.dtype
            own_casts[key] -= 1
            if own_casts[key] < 0:
                is_affected = True
                wanted = ops[ops.index(op)] = Op.wanted_cast(op.args[0], op.output)
                self._recorder.history.replace(op, wanted)
        return is_affected

    def _baseline(self, call: TorchCall) -> _Baseline | None:
        key = call.fn, tuple(map(_kind_of, leaves((call.args, call.kwargs)))), tuple(call.kwargs)
        if key not in self._baselines:
            self._baselines[key] = self._without_autocast(call)
        return self._baselines[key]

    def _without_autocast(self, call: TorchCall) -> _Baseline | None:
        try:
            with self._recorder.fakes.scratch():
                # Copies, since an in-place call must not bump the versions of the tensors twice.
                args, kwargs = substitute(_fresh, call.args), substitute(_fresh, call.kwargs)
                with _CastCounter() as counter:
                    result = call.fn(*args, **kwargs)
                return _Baseline(counter.casts, dtypes_in(result))
        except OP_FAILURES:  # mixed dtypes that only autocast reconciles
            return None


def _kind_of(argument: Any) -> Any:
    """What of it has a say in the dtypes."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.device, argument.ndim
    return argument if isinstance(argument, torch.dtype) else type(argument)


def _fresh(value: Any) -> Any:
    return torch.empty_like(value) if isinstance(value, torch.Tensor) else value
