"""A whole look-up that hit, kept so that it can be checked again with no Python for each weight."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from thunder_amp._torch.plain import likeness_test
from thunder_amp._torch.storage import is_dense, reinterpret
from thunder_amp._torch.tensors import write_count

from .request import Request

_storage, _offset = Tensor.untyped_storage, Tensor.storage_offset


def _fills_its_storage(weight: Tensor) -> bool:
    """Then no tensor like it can begin elsewhere in that storage."""
    return is_dense(weight.shape, weight.stride()) and weight.nbytes == weight.untyped_storage().nbytes()


def _as_requested(copy: Tensor, request: Request) -> Tensor:
    """Past the dispatcher, since the view outlives whatever mode is on now."""
    return reinterpret(copy, tuple(copy.shape)[::-1], copy.stride()[::-1], 0) if request.transposed else copy


class Recall:
    """It asks for all that the weights' shortcuts ask for, and is revoked with any of them."""

    __slots__ = ("copies", "_marks", "_storages", "_offsets", "_versions", "_tests", "_are_alike")

    def __init__(self, weights: Sequence[Tensor], shortcuts: Sequence[Any], requests: Sequence[Request]) -> None:
        copies, marks, storages, offsets, _, _, _, versions, tests = map(list, zip(*shortcuts, strict=True))
        self.copies: tuple[Tensor, ...] | None = tuple(map(_as_requested, copies, requests))  # None once it is revoked
        self._marks, self._storages, self._versions = marks, storages, versions
        self._offsets = None if all(map(_fills_its_storage, weights)) else offsets
        # The weights of one CUDA stream share their test.
        self._tests = list({test: position for position, test in enumerate(tests) if test is not None}.items())
        self._are_alike = None if all(request.is_guarded for request in requests) else likeness_test(weights)

    def copies_for(self, weights: Sequence[Tensor], marks: list[bool]) -> tuple[Tensor, ...] | None:
        """`marks` must have been read before this call."""
        if not (
            marks == self._marks
            and (self._are_alike is None or self._are_alike(*weights))
            and [*map(_storage, weights)] == [storage() for storage in self._storages]
            and (self._offsets is None or [*map(_offset, weights)] == self._offsets)
            and [*map(write_count, weights)] == self._versions
        ):
            return None
        for test, position in self._tests:
            if not test(weights[position]):
                return None
        return self.copies
