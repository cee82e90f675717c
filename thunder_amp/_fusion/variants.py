"""The kernels of a body, shared by all regions that do the same. Each is right for some values of its sizes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from thunder_amp._compiling import compiling
from thunder_amp._fusion import store
from thunder_amp._fusion.backend import Backend, Portable, portable
from thunder_amp._fusion.body import Body
from thunder_amp._fusion.builds import Build, in_thread, is_forbidden, settle
from thunder_amp._fusion.worker import in_worker, torch_settings
from thunder_amp._interrupts import interrupts_held
from thunder_amp._torch.dispatch import python_dispatcher
from thunder_amp._torch.graphs import record_graph
from thunder_amp._torch.tracing import FakeTensorMode, LocalSource
from thunder_amp._unobserved import plain_tensors


class Compiled(NamedTuple):
    condition: str  # on the terms that the kernel is passed
    kernel: Any  # or what a portable backend makes one of

    def fits(self, terms: Sequence[int]) -> bool:
        sizes = {f"t{index}": size for index, size in enumerate(passed(terms))}
        return bool(eval(_code(self.condition), SYMPY_INTERP, {"L": sizes}))


@functools.lru_cache(maxsize=1024)
def _code(condition: str) -> Any:
    return compile(condition, "<sizes of a kernel>", "eval")


@dataclass(frozen=True)
class _Variant:
    kinds: list[int]
    build: Build[Compiled]

    def serves(self, terms: Sequence[int]) -> bool:
        """One that is still compiling is expected to. After a failure no other is tried."""
        build = self.build
        if build.is_lost or (build.failure is None and self.kinds != _kinds(terms)):
            return False
        if not build.is_done:
            return True
        return (compiled := build.value()) is None or compiled.fits(terms)


@functools.lru_cache(maxsize=1024)
def _variants(backend: Backend, signature: str, threads: int | None) -> list[_Variant]:
    """Those begun so far. A kernel for the CPU has a slot for each thread, and would crash with more."""
    return []


def build_for(backend: Backend, body: Body, terms: Sequence[int], *, in_background: bool) -> Build[Compiled] | None:
    """The kernel for these values of the body's terms, which may not be done. None if it would have to be started,
    and that is forbidden.
    """
    variants = _variants(backend, body.signature, torch.get_num_threads() if body.device_type == "cpu" else None)

    def find() -> Build[Compiled] | None:
        return next((variant.build for variant in variants if variant.serves(terms)), None)

    if (build := find()) is None and (in_background or not is_forbidden()):
        with contextlib.nullcontext() if in_background else compiling("generating kernels"):
            if (build := find()) is None:  # else another thread was first
                build = _start(backend, body, terms, in_background)
                variants.append(_Variant(_kinds(terms), build))
    return build


def _start(backend: Backend, body: Body, terms: Sequence[int], in_background: bool) -> Build[Compiled]:
    if (maker := portable(backend, body.device_type)) is None:
        return Build(settle(Future(), _compile, backend, body, terms), lambda compiled: compiled)
    slot = store.Slot(store.own_code(), backend.name, body.signature, _kinds(terms), torch_settings())
    stored: list[Compiled] = slot.read() or []
    for compiled in stored:
        if compiled.fits(terms):
            with contextlib.suppress(ImportError, OSError):  # its files are gone
                return Build.of(_loaded(maker, compiled))

    def keep(compiled: Compiled) -> Compiled:
        loaded = _loaded(maker, compiled)
        slot.write([compiled, *(other for other in stored if other.condition != compiled.condition)])
        return loaded

    future = in_worker(_make, backend, body, terms) if in_background else _make(backend, body, terms)
    return Build(future, keep, in_background=in_background)


def _loaded(maker: Portable, compiled: Compiled) -> Compiled:
    return Compiled(compiled.condition, maker.load(compiled.kernel))


def _make(backend: Backend, body: Body, terms: Sequence[int]) -> "Future[Compiled]":
    """With a portable backend. Its Python runs in this thread, and its compiler elsewhere."""
    begun: Future[Compiled] = settle(Future(), _compile, backend, body, terms)
    if begun.exception() is not None:
        return begun
    condition, files = begun.result()
    return in_thread(lambda: Compiled(condition, files.result()))


def _compile(backend: Backend, body: Body, terms: Sequence[int]) -> Compiled:
    shape_env = ShapeEnv()
    symbols = [_symbol(shape_env, f"term{index}", size) for index, size in enumerate(passed(terms))]
    # Some of torch's C++ kernels cannot take symbolic sizes; their Python twins can.
    with plain_tensors(), python_dispatcher() if symbols else contextlib.nullcontext():
        with interrupts_held(), FakeTensorMode(shape_env=shape_env, static_shapes=True):
            graph, inputs = _record(body, _kinds(terms), symbols)
        kernel = backend.compile(graph, inputs)
    return Compiled(shape_env.produce_guards_expression(symbols) or "True", kernel)


# Torch takes a symbol to be at least 2. So -1, 0 and 1 are built into a kernel, and so is the sign of any other term.
def _kinds(terms: Sequence[int]) -> list[int]:
    return [max(-2, min(term, 2)) for term in terms]


def passed(terms: Sequence[int]) -> list[int]:
    return [abs(term) for term in terms if abs(term) >= 2]


def _symbol(shape_env: ShapeEnv, name: str, size: int) -> Any:
    source = LocalSource(name)
    symbol = shape_env.create_symbol(size, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=size, source=source)


def _record(body: Body, kinds: Sequence[int], symbols: Sequence[Any]) -> tuple[torch.fx.GraphModule, list[Any]]:
    """The body as a graph, and its fake inputs."""

    def evaluator() -> Callable[[Any], Any]:
        unused = iter(symbols)

        def term(kind: int) -> Any:
            if abs(kind) < 2:  # the kernel is built for this very value
                return kind
            return next(unused) if kind > 0 else -next(unused)

        return functools.partial(body.terms.evaluate, list(map(term, kinds)))

    evaluate, count = evaluator(), len(body.tensors)
    inputs = [
        torch.empty_strided([*map(evaluate, m.shape)], [*map(evaluate, m.strides)], dtype=m.dtype, device=m.device)
        for m in (x.meta for x in body.tensors)
    ] + list(symbols)
    # Only arithmetic that is done while the graph is recorded becomes a part of it.
    return record_graph(lambda *args: body.apply(args[:count], evaluator()), inputs), inputs
