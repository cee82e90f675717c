"""Our few kernels in C++. Each is built for the first trace that needs it, with Inductor's compiler and flags."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib import resources
from typing import Any, TypeVar

import torch

from thunder_amp import _buffers
from thunder_amp._fusion import Build, Slot, in_thread, in_worker, is_forbidden
from thunder_amp._torch import inductor

Function = TypeVar("Function", bound=Callable[..., Any])

_ROUNDINGS = {
    "at::vec::convert<at::BFloat16>(": "round_one_vector(",
    "at::vec::convert<at::BFloat16,1,float,2>(": "round_two_vectors(",
}


def _text(file: str) -> str:
    return (resources.files(__package__) / file).read_text()


def with_quick_rounding(source: str) -> str:
    """A generated kernel's source, with its roundings to bfloat16 made by rounding.h."""
    head, start, body = source.partition('extern "C"')
    quick = body
    for torchs, ours in _ROUNDINGS.items():
        quick = quick.replace(torchs, ours)
    return source if quick == body else f"{head}{_text('rounding.h')}{start}{quick}"


def _build(source: str, flags: Sequence[str]) -> "Future[str]":
    probe = inductor.vector_probe()

    def build() -> str:
        probe()
        return inductor.build_library(source, flags)

    return in_thread(build)


class Library:
    """What `name`.cpp makes. Calling it gives that, or None, and then torch's kernel must run.

    It is None on a CPU that `is_wanted` rules out, while it compiles in the background or may not be compiled, if
    `accept` refuses it, and, with one warning, if it cannot be built. `accept` sees it first, and may also declare its
    functions' types.
    """

    def __init__(
        self,
        name: str,
        flags: Sequence[str],
        accept: Callable[[ctypes.CDLL], bool] = lambda library: True,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._name, self._flags, self._accept, self._is_wanted = name, flags, accept, is_wanted
        self._build: Build[ctypes.CDLL] | None = None
        self._in_background = self._is_settled = False
        self._library: ctypes.CDLL | None = None

    def __call__(self) -> ctypes.CDLL | None:
        if not self._is_settled:
            if (build := self.compile_ahead(self._in_background)) is not None:
                if self._in_background and not build.is_done:
                    return None
                if (library := build.value()) is None:
                    build.warn(f"thunder_amp could not compile its {self._name} kernel, so torch's runs.")
                elif self._accept(library):
                    self._library = library
            self._is_settled = build is not None or not self._is_wanted()
        return self._library

    def needed_by(self, function: Function) -> Function:
        """Decorates a function that traces call, so that the library is built along with their regions."""
        vars(function).setdefault("libraries", []).append(self)
        return function

    def compile_ahead(self, in_background: bool) -> Build[ctypes.CDLL] | None:
        self._in_background = in_background
        if (self._build is None or self._build.is_lost) and self._is_wanted():
            self._build = self._start(in_background) if in_background or not is_forbidden() else None
        return self._build

    def _start(self, in_background: bool) -> Build[ctypes.CDLL]:
        # The disk cache goes by the text, so the header must be a part of it.
        source = _text(f"{self._name}.cpp").replace('#include "products.h"', _text("products.h"))
        slot = Slot(source, self._flags)
        if (stored := slot.read()) is not None:
            with contextlib.suppress(OSError):  # the file is gone
                return Build.of(ctypes.CDLL(stored))

        def keep(path: str) -> ctypes.CDLL:
            slot.write(path)
            return ctypes.CDLL(path)

        future = in_worker(_build, source, self._flags) if in_background else _build(source, self._flags)
        return Build(future, keep, in_background=in_background)


def scratch(nbytes: int) -> torch.Tensor:
    """Working memory for one call of a kernel."""
    return _buffers.empty((nbytes,), torch.uint8, _buffers.Use.WORK)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
