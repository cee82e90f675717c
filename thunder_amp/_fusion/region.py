"""A region at run time: it finds the kernel for a call, or runs op by op if there is none."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from thunder_amp._fusion.backend import Backend, Kernel, Warmable, portable
from thunder_amp._fusion.body import Body
from thunder_amp._fusion.builds import Build
from thunder_amp._fusion.variants import Compiled, build_for, passed
from thunder_amp._torch.copy_on_write import sparing_marks
from thunder_amp._torch.modes import in_dual_level
from thunder_amp._torch.plain import are_plain, likeness_test
from thunder_amp._torch.storage import is_out_of_memory

_MOST_REMEMBERED = 1024

_thread_count = torch.get_num_threads

# A call that can be repeated without a look-up: its number of threads, the test of its tensors, and its kernel.
_Call = tuple[int, Callable[..., bool], Kernel]
_NO_CALL: _Call = 0, lambda *tensors: False, lambda *args: ()


class Region:
    def __init__(self, name: str, backend: Backend, body: Body, examples: Mapping[str, Any]) -> None:
        """`examples` are the values that the body's symbols had in the call that was traced, or None."""
        self.name, self.backend, self.body = name, backend, body
        self.unfused_because: str | None = None  # in the last call
        self._examples = examples
        self._in_background = False
        self._count, self._has_symbols = len(body.tensors), bool(body.symbols)
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        self._latest = _NO_CALL
        self._latest_by_symbols: dict[Hashable, _Call] = {}

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        self.unfused_because = None
        if self._has_symbols:
            tensors, latest = args[: self._count], self._latest_by_symbols.get(args[self._count :], _NO_CALL)
        else:
            tensors, latest = args, self._latest
        threads, are_alike, kernel = latest
        if threads == _thread_count() and are_alike(*tensors) and not in_dual_level():
            return kernel(*args)
        return self._look_up(args)

    def _look_up(self, args: tuple[Any, ...]) -> Sequence[torch.Tensor]:
        tensors, symbols, threads = args[: self._count], args[self._count :], _thread_count()
        if not are_plain(tensors):
            return self._run_unfused("A kernel cannot read its tensors, or would bypass a mode.", *args)
        key = (threads, symbols, *((x.dtype, x.shape, x.stride()) for x in tensors))
        if (kernel := self._kernels.get(key)) is None:
            return self._first_call(key, args)
        self._latest = self._latest_by_symbols[symbols] = threads, likeness_test(tensors), kernel
        return kernel(*args)

    def compile_ahead(self, in_background: bool) -> Build[Compiled] | None:
        """Start on the kernel for the call that was traced, if a compiler can work on it meanwhile."""
        if portable(self.backend, self.body.device_type) is None:
            if in_background:
                _warn_of_waiting(self.backend.name, self.body.device_type)
            return None
        self._in_background = in_background
        if None in self._examples.values() or not self._takes(self._examples):
            return None
        return build_for(self.backend, self.body, self.body.terms.values(self._examples), in_background=in_background)

    def _takes(self, symbols: Mapping[str, Any]) -> bool:
        # A kernel takes its symbols for sizes, but an int may be less than 2.
        are_sizes = all(size >= 2 for size in symbols.values())
        return are_sizes and all(number.is_exact_in_kernels(symbols) for number in self.body.numbers)

    def _run_unfused(self, cause: str, *args: Any) -> Sequence[torch.Tensor]:
        self.unfused_because = cause
        return self.body.run(*args)

    def _keep(self, key: tuple[Any, ...], kernel: Kernel) -> Kernel:
        if len(self._kernels) >= _MOST_REMEMBERED:
            self._kernels.clear()
            self._latest_by_symbols.clear()
        self._kernels[key] = kernel
        return kernel

    def _keep_unfused(self, key: tuple[Any, ...], cause: str) -> Kernel:
        return self._keep(key, functools.partial(self._run_unfused, cause))

    def _first_call(self, key: tuple[Any, ...], args: Sequence[Any]) -> Sequence[torch.Tensor]:
        body, tensors = self.body, args[: self._count]
        symbols = dict(zip(body.symbols, args[self._count :], strict=True))
        if not self._takes(symbols):
            return self._keep_unfused(key, "One of its ints is below 2, or too large for a kernel.")(*args)
        if (relaid := _relaid(body, tensors, symbols)) is None:
            return self._keep_unfused(key, "An input has another dtype or layout than was traced.")(*args)
        terms = body.terms.values(symbols)
        build = self._build_for(terms)
        if isinstance(build, str):
            return self._run_unfused(build, *args)
        if (compiled := build.value()) is not None:
            kernel = _with_sizes(compiled.kernel, self._count, passed(terms)) if symbols else compiled.kernel
            kernel = sparing_marks(kernel, tensors)
            kernel = _after_relaying(kernel, relaid) if relaid else kernel
            try:
                results = kernel(*args)
            except Exception as error:  # nvFuser and Triton finish compiling only when they see real tensors
                if is_out_of_memory(error):
                    raise
                build.fail(error)
            else:
                has_shortcut = not relaid and issubclass(type(compiled.kernel), Warmable)
                self._keep(key, compiled.kernel.shortcut(kernel, tensors, passed(terms)) if has_shortcut else kernel)
                return results
        unfused = self._keep_unfused(key, f"It could not be compiled. {build.failure}")
        ops = ", ".join(dict.fromkeys(op.sym.name for op in body.ops))
        build.warn(
            f"{self.backend.name} could not compile {self.name} ({ops}; from {body.ops[-1].site}), so it runs unfused."
        )
        return unfused(*args)

    def _build_for(self, terms: Sequence[int]) -> Build[Compiled] | str:
        """Or why there is none for now. One that was under way may turn out to be for other sizes."""
        while True:
            build = build_for(self.backend, self.body, terms, in_background=self._in_background)
            if build is None:
                return "It has no kernel for this call, and set_stance forbids compiling one."
            if self._in_background and not build.is_done:
                return "Its kernel is still compiling."
            if (compiled := build.value()) is None or compiled.fits(terms):
                return build


@functools.cache
def _warn_of_waiting(backend: str, device_type: str) -> None:
    warnings.warn(f"{backend} cannot compile {device_type} kernels in the background, so calls wait.", stacklevel=2)


def _relaid(body: Body, tensors: Sequence[torch.Tensor], symbols: Mapping[str, Any]) -> dict[int, list[int]] | None:
    """An unfused op may return another layout or dtype than its fake version promised.

    These are the strides that some inputs must be copied to. None if that would not be enough.
    """
    relaid = {}
    for index, (value, tensor) in enumerate(zip(body.tensors, tensors, strict=True)):
        shape, strides = value.meta.evaluate(symbols)
        if tensor.dtype is not value.meta.dtype or list(tensor.shape) != shape:
            return None
        if any(size != 1 and a != b for size, a, b in zip(shape, strides, tensor.stride(), strict=False)):
            if not value.meta.dense:
                return None
            relaid[index] = strides
    return relaid


def _with_sizes(kernel: Kernel, count: int, sizes: Sequence[int]) -> Kernel:
    return lambda *args: kernel(*args[:count], *sizes)


def _after_relaying(kernel: Kernel, strides: dict[int, list[int]]) -> Kernel:
    def call(*args: Any) -> Sequence[torch.Tensor]:
        return kernel(
            *(x.new_empty_strided(x.shape, strides[i]).copy_(x) if i in strides else x for i, x in enumerate(args))
        )

    return call
