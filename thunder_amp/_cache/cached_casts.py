"""The hot path: what a compiled trace calls for its weights' copies."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from torch import Tensor
from torch.nn import Parameter

from .casting import cast_together
from .request import Lifetime, Pooled, Request
from .store import STORE
from .streams import is_capturing
from .watch import is_marked


class _Changing(NamedTuple):
    """The weights that change at every step. They are simply cast, except for one, which tells when that ends."""

    witness: int
    others: frozenset[int]


class CachedCasts:
    """The weight casts of one compiled trace. It holds no tensor: the copies belong to the store."""

    def __init__(self, requests: Sequence[Request], lifetime: Lifetime, pooled: Pooled = Pooled.NONE) -> None:
        if lifetime not in get_args(Lifetime):
            raise ValueError(f"weight_cache must be one of {get_args(Lifetime)}, not {lifetime!r}")
        self.requests = tuple(requests)
        self.lifetime, self.pooled = lifetime, pooled
        self._changing: _Changing | None = None
        with STORE.lock:
            self._lookups = [STORE.shortcuts[r.dtype, r.layout, lifetime].get for r in self.requests]

    def __call__(self, *weights: Tensor) -> Sequence[Tensor]:
        """`weight.detach().to(dtype)` for each request, or its rearrangement. Nobody may write to them."""
        if STORE.holds_cuda and is_capturing():
            return self._fetch(weights, range(len(weights)))

        changing = self._changing
        uncached = changing.others if changing else ()
        copies: list[Any] = []
        missing: list[int] = []
        for weight, lookup in zip(weights, self._lookups):  # noqa: B905
            if uncached and len(copies) in uncached:
                copies.append(None)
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
                        and (version is None or weight._version == version)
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
        if changing:
            for position, tensor in zip(uncached, self._cast_changing(weights, changing), strict=True):
                copies[position] = tensor
        return copies

    def _cast_changing(self, weights: Sequence[Tensor], changing: _Changing) -> list[Tensor]:
        casts = [(weights[position], self.requests[position].dtype) for position in changing.others]
        if STORE.is_used_once(weights[changing.witness]) and all(weight.requires_grad for weight, _ in casts):
            STORE.misses += len(casts)
            return cast_together(casts, pooled=range(0 if self.pooled is Pooled.NONE else len(casts)))
        self._changing = None
        copies = self._fetch(weights, list(changing.others))
        STORE.expect_reuse([weight for weight, _ in casts])
        return copies

    def _fetch(self, weights: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
        has_parameters = any(isinstance(weight, Parameter) for weight in weights)
        return STORE.fetch(
            [(weights[i], self.requests[i]) for i in positions], self.lifetime, has_parameters, self.pooled
        )

    def before_backward(self, weights: Sequence[Tensor]) -> None:
        """Let go of the copies that the coming optimizer step is expected to outdate before their next use."""
        if changing := self._changing:
            STORE.before_backward([weights[changing.witness]])
        elif len(used_once := STORE.before_backward(weights)) > 1:
            witness = min(used_once, key=lambda position: weights[position].numel())
            self._changing = _Changing(witness, frozenset(used_once) - {witness})

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedCasts, (self.requests, self.lifetime, self.pooled)

    def __repr__(self) -> str:
        return f"CachedCasts({[request.name for request in self.requests]}, {self.lifetime!r})"
