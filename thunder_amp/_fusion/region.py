"""A region at run time: compiled when it first runs, once for all regions that do the same."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from thunder_amp._compiling import compiling
from thunder_amp._fusion.backend import Backend, Kernel
from thunder_amp._fusion.sizes import Terms
from thunder_amp._ir import Number, Op, Value, leaves, map_leaves
from thunder_amp._state import plain_tensors
from thunder_amp._torch.copy_on_write import sparing_marks
from thunder_amp._torch.dispatch import python_dispatcher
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

    @functools.cached_property
    def numbers(self) -> list[Number]:
        """Those that its ops take."""
        return list(dict.fromkeys(x for op in self.ops for x in op.inputs if isinstance(x, Number)))

    @functools.cached_property
    def terms(self) -> Terms:
        return Terms([*(number for x in self.tensors for number in x.meta.numbers), *self.numbers])

    def run(self, *args: Any) -> tuple[torch.Tensor, ...]:
        """Op by op, when there is no kernel."""
        count = len(self.tensors)
        symbols = dict(zip(self.symbols, args[count:], strict=True))
        return self.apply(args[:count], lambda number: number.evaluate(symbols))

    def apply(self, tensors: Sequence[torch.Tensor], evaluate: Callable[[Number], Any]) -> tuple[torch.Tensor, ...]:
        values = dict(zip((x.name for x in self.tensors), tensors, strict=True))

        def look_up(x: Any) -> Any:
            return evaluate(x) if isinstance(x, Number) else values[x.name] if isinstance(x, Value) else x

        for op in self.ops:
            op_args, op_kwargs = map_leaves(look_up, op.operator_arguments)
            results = op.target(*op_args, **op_kwargs)  # type: ignore[misc]
            values.update({x.name: y for x, y in zip(leaves(op.output), leaves(results), strict=True) if x is not None})
        return tuple(values[x.name] for x in self.outputs)

    @functools.cached_property
    def signature(self) -> str:
        """Equal for regions that differ only in their names, as those of a model's layers do."""
        numbers: dict[str, int] = {}

        def describe(x: Any) -> Any:
            return (numbers.setdefault(x.name, len(numbers)), x.meta) if isinstance(x, Value) else x

        ops = [(op.target, op.operator_arguments, op.output) for op in self.ops]
        return repr(map_leaves(describe, (self.tensors, self.symbols, ops, self.outputs)))


# A kernel, with the test of the terms' values that it is right for.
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
        terms = body.terms.values(symbols)
        kernel = self._kernel_for(terms) if usable else None
        if kernel is not None:
            kernel = _with_sizes(kernel, self._count, _passed(terms)) if sizes else kernel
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
        return _variants(self.backend, self.body.signature, _thread_count() if on_cpu else None)

    def _kernel_for(self, terms: Sequence[int]) -> Kernel | None:
        variants = self._variants()
        for fits, kernel in variants:
            if fits(terms):
                return kernel
        with compiling(f"compiling {self.name}"):
            if not any(fits(terms) for fits, _ in variants):  # else another thread was first
                variants.append(self._compile(terms))
        return self._kernel_for(terms)

    def _compile(self, terms: Sequence[int]) -> _Variant:
        shape_env, kinds = ShapeEnv(), _kinds(terms)
        symbols = [_symbol(shape_env, f"term{index}", size) for index, size in enumerate(_passed(terms))]
        try:
            # Some of torch's C++ kernels cannot take symbolic sizes; their Python twins can.
            with plain_tensors(), python_dispatcher() if symbols else contextlib.nullcontext():
                with FakeTensorMode(shape_env=shape_env, static_shapes=True):
                    graph, inputs = _record(self.body, kinds, symbols)
                kernel = self.backend.compile(graph, inputs)
        except Exception as error:
            self._warn(error)
            return _UNFUSED
        condition = compile(shape_env.produce_guards_expression(symbols) or "True", "<sizes of a kernel>", "eval")

        def fits(terms: Sequence[int]) -> bool:
            sizes = {f"t{index}": size for index, size in enumerate(_passed(terms))}
            return _kinds(terms) == kinds and eval(condition, SYMPY_INTERP, {"L": sizes})

        return fits, kernel


# Torch takes a symbol to be at least 2. So -1, 0 and 1 are built into a kernel, and so is the sign of any other term.
def _kinds(terms: Sequence[int]) -> list[int]:
    return [max(-2, min(term, 2)) for term in terms]


def _passed(terms: Sequence[int]) -> list[int]:
    return [abs(term) for term in terms if abs(term) >= 2]


def _symbol(shape_env: ShapeEnv, name: str, size: int) -> Any:
    source = LocalSource(name)
    symbol = shape_env.create_symbol(size, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=size, source=source)


def _record(body: Body, kinds: Sequence[int], symbols: Sequence[Any]) -> tuple[torch.fx.GraphModule, list[Any]]:
    """The body as a graph, and its fake inputs."""

    def evaluator() -> Callable[[Any], Any]:
        unused = iter(symbols)
        terms = [next(unused) if kind == 2 else -next(unused) if kind == -2 else kind for kind in kinds]
        return functools.partial(body.terms.evaluate, terms)

    evaluate, count = evaluator(), len(body.tensors)
    inputs = [
        torch.empty_strided([*map(evaluate, m.shape)], [*map(evaluate, m.strides)], dtype=m.dtype, device=m.device)
        for m in (x.meta for x in body.tensors)
    ] + list(symbols)
    # Only arithmetic that is done while the graph is recorded becomes a part of it.
    return record_graph(lambda *args: body.apply(args[:count], evaluator()), inputs), inputs


def _with_sizes(kernel: Kernel, count: int, sizes: Sequence[int]) -> Kernel:
    return lambda *args: kernel(*args[:count], *sizes)


def _after_relaying(kernel: Kernel, strides: dict[int, list[int]]) -> Kernel:
    def call(*args: Any) -> Sequence[torch.Tensor]:
        return kernel(
            *(x.new_empty_strided(x.shape, strides[i]).copy_(x) if i in strides else x for i, x in enumerate(args))
        )

    return call
