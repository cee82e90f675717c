"""The hot path: what a compiled trace calls for its weights' copies."""

from collections.abc import Sequence
from typing import Any, cast, get_args

from torch import Tensor
from torch.nn import Parameter

from thunder_amp._torch.tensors import write_count

from .changing import Changing, step_count
from .recall import Recall
from .records import COPY_IN_SHORTCUT, VERSION_IN_SHORTCUT, Shortcut
from .request import Lifetime, Pooled, Request
from .store import STORE
from .streams import is_capturing
from .watch import is_marked

_MOST_RECALLS = 1024


class CachedCasts:
    """The weight casts of one compiled trace. The copies belong to the store, which can take them back at any time."""

    def __init__(self, requests: Sequence[Request], lifetime: Lifetime, pooled: Pooled = Pooled.NONE) -> None:
        if lifetime not in get_args(Lifetime):
            raise ValueError(f"weight_cache must be one of {get_args(Lifetime)}, not {lifetime!r}")
        self.requests = tuple(requests)
        self.lifetime, self.pooled = lifetime, pooled
        self._transposed = [position for position, request in enumerate(requests) if request.transposed]
        self._changing: Changing | None = None
        self._step_at_backward = 0
        self._recalls: dict[tuple[int, ...], Recall] = {}  # by the weights' ids, as several layers may use one trace
        with STORE.lock:
            self._lookups = [STORE.shortcuts[r.dtype, r.layout, lifetime].get for r in self.requests]

    def asking(self, requests: Sequence[Request]) -> "CachedCasts":
        return CachedCasts(requests, self.lifetime, self.pooled)

    def __call__(self, *weights: Tensor) -> Sequence[Tensor]:
        """`weight.detach().to(dtype)` for each request, in the form that it asks for. Nobody may write to them."""
        if STORE.holds_cuda and is_capturing():
            return self._with_transposes(self._fetch(weights, range(len(weights))))
        if self._changing is not None:
            return self._with_transposes(self._while_changing(self._changing, weights))
        key = tuple(map(id, weights))
        if (recall := self._recalls.get(key)) is not None and recall.copies is not None:
            try:
                # The marks are read first. The store revokes before it marks again, so whatever is found
                # afterwards belongs to these marks or later ones, and no lock is needed.
                if (recalled := recall.copies_for(weights, [*map(is_marked, weights)])) is not None:
                    STORE.hits += len(recalled)
                    return recalled
            except RuntimeError:  # a tensor with no storage, or no version counter any more
                pass
        copies: list[Any] = list(weights)
        if (shortcuts := self._look_up(weights, range(len(weights)), copies)) is not None:
            self._remember(key, weights, shortcuts)
        return self._with_transposes(copies)

    def _with_transposes(self, copies: list[Tensor]) -> list[Tensor]:
        for position in self._transposed:
            copies[position] = copies[position].t()
        return copies

    def _look_up(self, weights: Sequence[Tensor], positions: Sequence[int], copies: list[Any]) -> list[Shortcut] | None:
        """Fills in `copies` at these positions. Returns the shortcuts if every one of them had a valid one."""
        found = [self._valid_shortcut(weights[position], position) for position in positions]
        missing = []
        for position, shortcut in zip(positions, found, strict=True):
            if shortcut is None:
                missing.append(position)
            else:
                copies[position] = shortcut[COPY_IN_SHORTCUT]
        STORE.hits += len(positions) - len(missing)
        if not missing:
            return cast(list[Shortcut], found)
        for position, tensor in zip(missing, self._fetch(weights, missing), strict=True):
            copies[position] = tensor
        return None

    def _valid_shortcut(self, weight: Tensor, position: int) -> Shortcut | None:
        try:
            marked_now = is_marked(weight)  # first, as above
            if (shortcut := self._lookups[position](id(weight))) is None:
                return None
            _, marked, storage, offset, shape, strides, dtype, version, test = shortcut
            is_valid = (
                marked_now is marked
                and weight.untyped_storage() is storage()
                and weight.storage_offset() == offset
                and weight.shape == shape
                and weight.stride() == strides
                and weight.dtype is dtype
                and (version is None or write_count(weight) == version)
                and (test is None or test(weight))
            )
        except RuntimeError:
            return None
        return shortcut if is_valid else None

    def _remember(self, key: tuple[int, ...], weights: Sequence[Tensor], shortcuts: list[Shortcut]) -> None:
        # A recall can take no weight twice, and none that lacks a version counter.
        if not key or len(set(key)) < len(key) or any(shortcut[VERSION_IN_SHORTCUT] is None for shortcut in shortcuts):
            return
        with STORE.lock:
            if all(lookup(x) is shortcut for lookup, x, shortcut in zip(self._lookups, key, shortcuts, strict=True)):
                for outdated in list(self._recalls) if len(self._recalls) >= _MOST_RECALLS else [key]:
                    if (old := self._recalls.pop(outdated, None)) is not None:
                        old.copies = None
                recall = self._recalls[key] = Recall(weights, shortcuts, self.requests)
                STORE.vouch_for(recall, weights)

    def _while_changing(self, changing: Changing, weights: Sequence[Tensor]) -> list[Tensor]:
        copies = list(weights)
        have_changed = changing.have_changed(weights)
        if not have_changed or changing.is_due_for_review():
            self._changing = None
            self._look_up(weights, range(len(weights)), copies)
            if not have_changed:
                STORE.expect_reuse([weights[position] for position in changing.positions])
            return copies
        if changing.others:
            self._look_up(weights, changing.others, copies)
        STORE.misses += len(changing.positions)
        made = changing.caster(*[weights[position] for position in changing.to_cast])
        for position, copy in zip(changing.to_cast, made, strict=True):
            copies[position] = copy
        return copies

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
                self._changing = Changing(used_once, self.requests, self.pooled)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedCasts, (self.requests, self.lifetime, self.pooled)

    def __repr__(self) -> str:
        return f"CachedCasts({[request.name for request in self.requests]}, {self.lifetime!r})"
