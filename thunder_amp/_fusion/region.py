"""A region at run time: compiled when it first runs, once for all regions that do the same."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from thunder_amp._compiling import compiling
from thunder_amp._fusion.backend import Backend, Kernel
from thunder_amp._ir import Number, Op, Value, leaves, map_leaves
from thunder_amp._state import plain_tensors
from thunder_amp._torch.copy_on_write import sparing_marks
from thunder_amp._torch.graphs import record_graph
from thunder_amp._torch.plain import are_plain, in_dual_level, likeness_test
from thunder_amp._torch.storage import is_out_of_memory
from thunder_amp._torch.tracing import FakeTensorMode, LocalSource

_MOST_REMEMBERED = 1024

_thread_count = torch.get_num_threads


@dataclass(frozen=True)
class Body:
    """What a region computes. It is called with its tensors and then the values of its symbols."""

    ops: Sequence[Op]
    tensors: Sequence[Value]
    symbols: Sequence[str]
    outputs: Sequence[Value]

    @property
    def numbers(self) -> set[Number]:
        return {x for op in self.ops for x in op.inputs if isinstance(x, Number)}

    def run(self, *args: Any) -> tuple[torch.Tensor, ...]:
        """Op by op: on fakes to make the graph, and on real tensors when there is no kernel."""
        values = dict(zip((*(x.name for x in self.tensors), *self.symbols), args, strict=True))

        def look_up(x: Any) -> Any:
            return x.evaluate(values) if isinstance(x, Number) else values[x.name] if isinstance(x, Value) else x

        for op in self.ops:
            op_args, op_kwargs = map_leaves(look_up, op.operator_arguments)
            results = op.target(*op_args, **op_kwargs)  # type: ignore[misc]
            values.update({x.name: y for x, y in zip(leaves(op.output), leaves(results), strict=True) if x is not None})
        return tuple(values[x.name] for x in self.outputs)

    def signature(self) -> str:
        """Equal for regions that differ only in their names, as those of a model's layers do."""
        numbers: dict[str, int] = {}

        def describe(x: Any) -> Any:
            return (numbers.setdefault(x.name, len(numbers)), x.meta) if isinstance(x, Value) else x

        ops = [(op.target, op.operator_arguments, op.output) for op in self.ops]
        return repr(map_leaves(describe, (self.tensors, self.symbols, ops, self.outputs)))


# A kernel, with the test of the sizes that it is right for.
_Variant = tuple[Callable[[Sequence[int]], bool], Kernel | None]
_UNFUSED: _Variant = (lambda sizes: True, None)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _variants(backend: Backend, signature: str, threads: int | None) -> list[_Variant]:
    """The kernels compiled so far. One for the CPU has a slot for each thread, and would crash with more."""
    return []


class Region:
    def __init__(self, name: str, backend: Backend, body: Body) -> None:
        self.name, self.backend, self.body = name, backend, body
        self.unfused_because: str | None = None
        self._count = len(body.tensors)
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        # For a number of threads and the symbols' values: the kernel that ran last, and the test of what it may get.
        self._latest: dict[tuple[Any, ...], tuple[Callable[..., bool], Kernel]] = {}

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        count = self._count
        tensors, setting = args[:count], (_thread_count(), *args[count:])
        latest = self._latest.get(setting)
        if latest is not None and latest[0](*tensors) and not in_dual_level():
            return latest[1](*args)
        if not are_plain(tensors):
            return self.body.run(*args)
        key = (*setting, *((x.dtype, x.shape, x.stride()) for x in tensors))
        kernel = self._kernels.get(key)
        if kernel is None:
            return self._first_call(key, args)
        self._latest[setting] = likeness_test(tensors), kernel
        return kernel(*args)

    def _first_call(self, key: tuple[Any, ...], args: Sequence[Any]) -> Sequence[torch.Tensor]:
        """nvFuser and Triton finish compiling only when they see real tensors, so this call may still fail."""
        kernel = self._prepare(key, args)
        try:
            return kernel(*args)
        except Exception as error:
            if kernel == self.body.run or is_out_of_memory(error):
                raise
            self._variants()[:] = [_UNFUSED]
            self._kernels[key] = self.body.run
            self._warn(error)
        return self.body.run(*args)

    def _warn(self, error: Exception) -> None:
        self.unfused_because = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
        ops = ", ".join(dict.fromkeys(op.sym.name for op in self.body.ops))
        warnings.warn(
            f"{self.backend.name} could not compile {self.name} ({ops}; from {self.body.ops[-1].site}), "
            f"so it runs unfused. {self.unfused_because}",
            stacklevel=3,
        )

    def _prepare(self, key: tuple[Any, ...], args: Sequence[Any]) -> Kernel:
        body, sizes = self.body, args[self._count :]
        symbols = dict(zip(body.symbols, sizes, strict=True))
        # An unfused op may return another layout or dtype than its fake version promised.
        relaid: dict[int, list[int]] = {}
        usable = all(number.is_exact_in_kernels(symbols) for number in body.numbers)
        usable &= all(size >= 2 for size in sizes)  # a kernel takes its symbols for sizes, but an int may be less
        for index, (value, tensor) in enumerate(zip(body.tensors, args, strict=False)):
            shape, strides = value.meta.evaluate(symbols)
            usable &= tensor.dtype is value.meta.dtype and list(tensor.shape) == shape
            if any(size != 1 and a != b for size, a, b in zip(shape, strides, tensor.stride(), strict=False)):
                usable &= value.meta.dense
                relaid[index] = strides
        kernel = self._kernel_for(sizes) if usable else None
        if kernel is not None:
            kernel = sparing_marks(kernel, args[: self._count])
        if len(self._kernels) >= _MOST_REMEMBERED:
            self._kernels.clear()
            self._latest.clear()
        chosen = self._kernels[key] = (
            body.run if kernel is None else _after_relaying(kernel, relaid) if relaid else kernel
        )
        return chosen

    def _variants(self) -> list[_Variant]:
        on_cpu = self.body.ops[0].tensors[0].meta.device.type == "cpu"
        return _variants(self.backend, self.body.signature(), _thread_count() if on_cpu else None)

    def _kernel_for(self, sizes: Sequence[int]) -> Kernel | None:
        variants = self._variants()
        for fits, kernel in variants:
            if fits(sizes):
                return kernel
        with compiling(f"compiling {self.name}"):
            if not any(fits(sizes) for fits, _ in variants):  # else another thread was first
                variants.append(self._compile(sizes))
        return self._kernel_for(sizes)

    def _compile(self, sizes: Sequence[int]) -> _Variant:
        shape_env = ShapeEnv()
        symbols: list[Any] = []
        for name, size in zip(self.body.symbols, sizes, strict=True):
            source = LocalSource(name)
            symbol = shape_env.create_symbol(size, source, DimDynamic.DYNAMIC)
            symbols.append(shape_env.create_symintnode(symbol, hint=size, source=source))
        values = dict(zip(self.body.symbols, symbols, strict=True))
        try:
            with plain_tensors():
                with FakeTensorMode(shape_env=shape_env, static_shapes=True):
                    metas = [x.meta for x in self.body.tensors]
                    inputs = [torch.empty_strided(*m.evaluate(values), dtype=m.dtype, device=m.device) for m in metas]
                    graph = record_graph(self.body.run, [*inputs, *symbols])
                kernel = self.backend.compile(graph, [*inputs, *symbols])
        except Exception as error:
            self._warn(error)
            return _UNFUSED
        condition = shape_env.produce_guards_expression(symbols) if symbols else None
        return lambda sizes: not condition or shape_env.evaluate_guards_expression(condition, sizes), kernel


def _after_relaying(kernel: Kernel, strides: dict[int, list[int]]) -> Kernel:
    def call(*args: Any) -> Sequence[torch.Tensor]:
        return kernel(
            *(x.new_empty_strided(x.shape, strides[i]).copy_(x) if i in strides else x for i, x in enumerate(args))
        )

    return call
