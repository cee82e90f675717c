"""The hot path: what a compiled trace calls for its weights' copies."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from torch import Tensor
from torch.nn import Parameter

from thunder_amp._torch.tensors import write_count

from .casting import cast_together
from .changing import Changing, step_count
from .request import Lifetime, Pooled, Request
from .store import STORE
from .streams import is_capturing
from .watch import is_marked


class CachedCasts:
    """The weight casts of one compiled trace. It holds no tensor: the copies belong to the store."""

    def __init__(self, requests: Sequence[Request], lifetime: Lifetime, pooled: Pooled = Pooled.NONE) -> None:
        if lifetime not in get_args(Lifetime):
            raise ValueError(f"weight_cache must be one of {get_args(Lifetime)}, not {lifetime!r}")
        self.requests = tuple(requests)
        self.lifetime, self.pooled = lifetime, pooled
        self._changing: Changing | None = None
        self._step_at_backward = 0
        with STORE.lock:
            self._lookups = [STORE.shortcuts[r.dtype, r.layout, lifetime].get for r in self.requests]

    def asking(self, requests: Sequence[Request]) -> "CachedCasts":
        return CachedCasts(requests, self.lifetime, self.pooled)

    def __call__(self, *weights: Tensor) -> Sequence[Tensor]:
        """`weight.detach().to(dtype)` for each request, or its rearrangement. Nobody may write to them."""
        if STORE.holds_cuda and is_capturing():
            return self._fetch(weights, range(len(weights)))

        uncached: Collection[int] = ()
        reused: Collection[int] = ()
        if changing := self._changing:
            if not changing.have_changed(weights):
                self._changing, reused = None, changing.positions
            elif changing.is_due_for_review():
                self._changing = None
            else:
                uncached = changing.positions
        copies: list[Any] = []
        missing: list[int] = []
        for weight, lookup in zip(weights, self._lookups):  # noqa: B905
            if uncached and len(copies) in uncached:
                copies.append(weight)
                continue
            try:
                # The mark is read first. The store revokes shortcuts before it marks again, so whichever
                # one is found afterwards belongs to this mark or a later one, and no lock is needed.
                marked_now = is_marked(weight)
                shortcut = lookup(id(weight))
                if shortcut is not None:
                    copy, marked, storage, offset, shape, strides, dtype, version, test = shortcut
                    if (
                        marked_now is marked
                        and weight.untyped_storage() is storage()
                        and weight.storage_offset() == offset
                        and weight.shape == shape
                        and weight.stride() == strides
                        and weight.dtype is dtype
                        and (version is None or write_count(weight) == version)
                        and (test is None or test(weight))
                    ):
                        copies.append(copy)
                        continue
            except RuntimeError:  # a tensor with no storage, or no version counter any more
                pass
            missing.append(len(copies))
            copies.append(None)

        STORE.hits += len(copies) - len(missing) - len(uncached)
        if missing:
            # A stale copy must not stay alive here while its successor is made.
            copy = shortcut = None  # type: ignore[assignment]
            for position, tensor in zip(missing, self._fetch(weights, missing), strict=True):
                copies[position] = tensor
        if reused:
            STORE.expect_reuse([weights[position] for position in reused])
        if uncached:
            self._cast_in_place(copies, uncached)
        return copies

    def _cast_in_place(self, weights: list[Tensor], positions: Collection[int]) -> None:
        STORE.misses += len(positions)
        positions = [position for position in positions if not self.requests[position].may_be_uncast]
        casts = [(weights[position], self.requests[position].dtype) for position in positions]
        pooled = range(0 if self.pooled is Pooled.NONE else len(casts))
        for position, copy in zip(positions, cast_together(casts, pooled), strict=True):
            weights[position] = copy

    def _fetch(self, weights: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
        has_parameters = any(isinstance(weight, Parameter) for weight in weights)
        return STORE.fetch(
            [(weights[i], self.requests[i]) for i in positions], self.lifetime, has_parameters, self.pooled
        )

    def before_backward(self, weights: Sequence[Tensor]) -> None:
        """Let go of the copies that the coming optimizer step is expected to outdate before their next use."""
        if self._changing is None:
            before, self._step_at_backward = self._step_at_backward, step_count()
            if (used_once := STORE.before_backward(weights)) and before != self._step_at_backward:
                self._changing = Changing(used_once)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedCasts, (self.requests, self.lifetime, self.pooled)

    def __repr__(self) -> str:
        return f"CachedCasts({[request.name for request in self.requests]}, {self.lifetime!r})"
