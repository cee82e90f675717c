"""NumPy arrays and other buffers. Native code writes into them unseen, so they are compared with copies."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from thunder_amp._capture.tensors.writes import is_written
from thunder_amp._errors import UnsupportedError

_BUFFERS = (np.ndarray, bytearray, memoryview)


def is_buffer(value: Any) -> bool:
    return isinstance(value, _BUFFERS) or type(value).__module__ == "array"


def holds_objects(buffer: Any) -> bool:
    """As its items, or beside them as a masked array does."""
    return bool(getattr(buffer, "__dict__", None)) or _as_array(buffer).dtype.hasobject


def _as_array(buffer: Any) -> np.ndarray:
    return np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """The address of its first byte, and the one after its last. Strides may be negative."""
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return start, start + sum(map(abs, spans)) + array.itemsize


def same_array(buffer: Any, copy: np.ndarray) -> bool:
    now = _as_array(buffer)
    return now.dtype == copy.dtype and now.shape == copy.shape and now.tobytes() == copy.tobytes()


class Arrays:
    def __init__(self) -> None:
        self._outer: dict[int, tuple[Any, np.ndarray, str]] = {}  # by id: the buffer, a copy, its path
        self._lent: list[tuple[Any, np.ndarray, torch.Tensor]] = []  # and the tensor that lies in its memory

    def watch(self, buffer: Any, path: str) -> np.ndarray:
        """It comes from outside the function. Returns a copy."""
        return self._outer.setdefault(id(buffer), (buffer, _as_array(buffer).copy(), path))[1]

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A native call, which may get buffers."""
        buffers = [x for x in (*args, *kwargs.values()) if is_buffer(x)]
        if not buffers:
            return fn(*args, **kwargs)
        self._refuse_reads_of_written(buffers)
        try:
            result = fn(*args, **kwargs)
        finally:
            if getattr(fn, "__name__", "") != "__getitem__":
                self.check()
        if isinstance(result, torch.Tensor) and _may_share(fn, buffers[0], result):
            self._lent.append((buffers[0], _as_array(buffers[0]).copy(), result))
        return result

    def check(self) -> None:
        """Raise if a buffer has been written in a way that the trace does not repeat."""
        if path := self.restore():
            raise UnsupportedError(f"The write into the array {path} would not be repeated.")
        if not all(same_array(buffer, copy) for buffer, copy, _ in self._lent):
            raise UnsupportedError("An array is changed while a tensor shares its memory.")
        self._refuse_reads_of_written(buffer for buffer, _, _ in self._outer.values())

    def refuse_overlap(self, written: list[torch.Tensor]) -> None:
        """An array from outside that was read must not overlap one of these tensors, which the trace writes later."""
        for buffer, _, path in self._outer.values():
            start, end = _bounds(_as_array(buffer))
            for storage in (x.untyped_storage() for x in written if x.is_cpu):
                if start < storage.data_ptr() + storage.nbytes() and storage.data_ptr() < end:
                    raise UnsupportedError(f"A tensor is written into, and the array {path} shares its memory.")

    def restore(self) -> str | None:
        """Undo the writes into arrays from outside, and give the path of one that had any."""
        written = None
        for buffer, copy, path in self._outer.values():
            if not same_array(buffer, copy):
                written = path
                if isinstance(buffer, np.ndarray):
                    if buffer.shape != copy.shape:
                        buffer.resize(copy.shape, refcheck=False)
                    buffer[...] = copy
                elif isinstance(buffer, (bytearray, memoryview)):
                    buffer[:] = copy.data
                else:
                    buffer[:] = type(buffer)(buffer.typecode, copy.tobytes())
        return written

    def _refuse_reads_of_written(self, buffers: Iterable[Any]) -> None:
        written = [_as_array(buffer) for buffer, _, tensor in self._lent if is_written(tensor)]
        if written and any(np.may_share_memory(_as_array(x), y) for x in buffers for y in written):
            raise UnsupportedError("A tensor is written into, and an array that shares its memory is still in use.")


def _may_share(fn: Any, buffer: Any, tensor: torch.Tensor) -> bool:
    if fn in (torch.from_numpy, torch.frombuffer):
        return True
    is_view = fn in (torch.as_tensor, torch.asarray, torch.Tensor)
    return is_view and tensor.is_cpu and tensor.element_size() == _as_array(buffer).itemsize
