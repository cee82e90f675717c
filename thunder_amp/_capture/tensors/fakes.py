"""Fake stand-ins for the tensors that a function reads, with symbols for the sizes that have been seen to vary."""

import contextlib
import enum
import logging
import re
import struct
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.proxies import ProxyTag
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from thunder_amp._capture.tensors.writes import is_written
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Names, Number, TensorMeta, Value
from thunder_amp._torch.autograd import DelayedError
from thunder_amp._torch.dispatch import NO_TORCH_FUNCTION, no_function_modes, python_dispatcher
from thunder_amp._torch.storage import storage_of
from thunder_amp._torch.tracing import (
    FakeTensor,
    FakeTensorMode,
    LocalSource,
    first_name_of,
    marked_dims,
    set_conj,
    set_neg,
)
from thunder_amp._unobserved import plain_tensors

# For the path of a tensor or of a number, the sizes that it had when the function was last traced, and which varied.
SizeHistory = Mapping[str, tuple[tuple[int, ...], tuple[bool, ...]]]
# What ops on fake tensors raise, for bad arguments as well as for good ones that they cannot follow.
OP_FAILURES = (RuntimeError, AssertionError, ValueError, TypeError, IndexError)
_NUMBER_OF_A_LAYER = re.compile(r"\[\d+\](?=[.\[])")


def strides_path(path: str) -> str:
    """Where a SizeHistory has a tensor's strides."""
    return f"the strides of {path}"


class Symbolic(enum.IntEnum):
    """What becomes a symbol if it varies."""

    NOTHING = 0
    SIZES = 1  # and ints
    FLOATS_TOO = 2


@dataclass
class Input:
    """A tensor that exists before the call."""

    real: torch.Tensor
    fake: torch.Tensor
    value: Value
    path: str
    edge: torch.autograd.graph.GradientEdge | None  # where its gradient arrives, whatever is written into it later
    first_grad_fn: Any  # the fake's, before the function ran

    @property
    def has_new_history(self) -> bool:
        """Whether the function has written into it under autograd. The trace then works on a clone."""
        return self.fake.grad_fn is not self.first_grad_fn

    @property
    def is_weight(self) -> bool:
        real = self.real
        return isinstance(real, torch.nn.Parameter) or (real.is_leaf and real.requires_grad)


class Fakes:
    def __init__(self, names: Names, history: SizeHistory, symbolic: Symbolic, varying: Collection[str]) -> None:
        """The sizes and numbers of the arguments named in `varying` are symbols before they have changed."""
        self._varying = varying
        self.shape_env = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True, static_shapes=True)
        self.inputs: dict[int, Input] = {}  # by the id of the real tensor
        self.symbols: dict[Hashable, Any] = {}  # for sizes and ints; those with one key share a symbol
        self.floats: list[Number] = []  # the symbols for floats, which torch's reasoning about shapes never sees
        self.sizes: dict[str, tuple[tuple[int, ...], tuple[bool, ...]]] = {}
        self._names, self._history, self._symbolic = names, history, symbolic

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Fake mode, without its log of each op that fails: we retry those, or raise eager's own error."""
        logger = logging.getLogger(FakeTensor.__module__)
        logger.addFilter(_drop)
        try:
            with self.mode:
                yield
        finally:
            logger.removeFilter(_drop)

    def python_kernels(self) -> contextlib.AbstractContextManager[Any]:
        """Some of torch's C++ kernels cannot take symbolic sizes; their Python twins can."""
        return python_dispatcher() if self.symbols else contextlib.nullcontext()

    @property
    def has_any_symbol(self) -> bool:
        return bool(self.symbols or self.floats)

    @property
    def have_values(self) -> bool:
        """Whether the caller's own tensors are real, and not fake or meta ones in their turn."""
        with no_function_modes():
            return not any(x.real.is_meta or isinstance(x.real, FakeTensor) for x in self.inputs.values())

    def inputs_under(self, fake: torch.Tensor) -> list[Input]:
        """Those whose memory it lies in."""
        with no_function_modes():
            return [source for source in self.inputs.values() if storage_of(source.fake) == storage_of(fake)]

    def any_input_is_written(self) -> bool:
        return any(is_written(source.fake) for source in self.inputs.values())

    def owns(self, value: Any) -> bool:
        return isinstance(value, FakeTensor) and value.fake_mode is self.mode

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Fake tensors made in here are not recorded."""
        with plain_tensors(), self.mode, self.python_kernels():
            yield

    def _symbol(self, key: Hashable, size: int) -> Any:
        # Torch's reasoning about shapes takes every symbol to be at least 2.
        if size < 2 or not self._symbolic:
            return size
        if key not in self.symbols:
            source = LocalSource(f"size{len(self.symbols)}")
            symbol = self.shape_env.create_symbol(size, source, DimDynamic.DYNAMIC)
            self._keep(key, symbol, size, source)
        return self.symbols[key]

    def _keep(self, key: Hashable, symbol: Any, example: int, source: LocalSource) -> Any:
        self.symbols[key] = self.shape_env.create_symintnode(symbol, hint=example, source=source)
        self._names.taken.add(str(symbol))
        return self.symbols[key]

    def _varied(self, path: str, sizes: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        """What the sizes were before, and which have ever changed."""
        before, varied = self._history.get(path, ((), ()))
        if len(before) != len(sizes):
            before, varied = sizes, (False,) * len(sizes)
        varied = tuple(flag or old != new for flag, old, new in zip(varied, before, sizes, strict=True))
        self.sizes[path] = sizes, varied
        return before, varied

    def sizes_at(self, path: str, sizes: tuple[int, ...], marked: Collection[int] = ()) -> list[Any]:
        """`sizes`, with symbols for those that vary. Sizes that have changed in step share a symbol."""
        before, varied = self._varied(path, sizes)
        if re.split(r"[.\[]", path)[0] in self._varying:
            marked = range(len(sizes))
        result, place = list(sizes), _NUMBER_OF_A_LAYER.sub("", path)  # the layers of a cache grow in step
        for dim, size in enumerate(sizes):
            if dim in marked or varied[dim]:
                result[dim] = self._symbol((place, dim, size) if dim in marked else (before[dim], size), size)
        return result

    def _number_varies(self, path: str, value: int, kind: str = "") -> bool:
        """An argument's attributes are mostly settings, such as a layer's, so those must change first."""
        (varied,) = self._varied(kind + path, (value,))[1]
        return varied or ("." not in path and path.partition("[")[0] in self._varying)

    def int_at(self, path: str, value: int) -> Any:
        """The int, or a symbol if it varies. Unlike a size's, that stands for 0, 1 and negative numbers too."""
        if not (self._number_varies(path, value) and self._symbolic):
            return value
        source = LocalSource(f"size{len(self.symbols)}")
        symbol = self.shape_env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        return self._keep(len(self.symbols), symbol, value, source)

    def float_varies(self, path: str, value: float) -> bool:
        (bits,) = struct.unpack("q", struct.pack("d", value))  # which tell 0.0 from -0.0, and find NaN unchanged
        return self._number_varies(path, bits, "the float ") and self._symbolic is Symbolic.FLOATS_TOO

    def _strides(self, real: torch.Tensor, shape: list[Any], path: str) -> list[Any]:
        """Each stride as the product of the sizes inside it, where it is that."""
        strides: list[Any] = list(real.stride())
        is_dense = TensorMeta.of(real).dense
        before, varied = (strides, ()) if is_dense else self._varied(strides_path(path), real.stride())
        product, real_product = 1, 1
        for dim in sorted(range(real.ndim), key=lambda d: (real.stride(d), real.size(d) != 1, -d)):
            if real.stride(dim) == real_product:
                strides[dim] = product
            elif varied and varied[dim]:  # only here, since no guard would give an unused symbol its value
                strides[dim] = self._symbol((before[dim], strides[dim]), strides[dim])
            if real.stride(dim) and (real.size(dim) != 1 or real.stride(dim) == real_product):
                product, real_product = strides[dim] * shape[dim], real.stride(dim) * real.size(dim)
        return strides

    def add(self, real: torch.Tensor, path: str) -> Input:
        with plain_tensors():
            _check_plain(real, path)
            shape, strides = list(real.shape), list(real.stride())
            if not isinstance(real, torch.nn.Parameter):
                shape = self.sizes_at(path, tuple(shape), marked_dims(real))
                strides = self._strides(real, shape, path)
            dtype, device, requires_grad, is_leaf = real.dtype, real.device, real.requires_grad, real.is_leaf
            is_conj, is_neg = real.is_conj(), real.is_neg()
            name = self._names.for_tensor(path)
            Value(name, TensorMeta.of(real))  # refuses what Thunder cannot hold, before a fake needs that device
            with self.mode, self.python_kernels(), torch.enable_grad():
                fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                set_conj(fake, is_conj)
                set_neg(fake, is_neg)
                fake.requires_grad_(requires_grad)
                if not is_leaf:  # unlike a leaf, it may be written into
                    fake = DelayedError("stands for the caller's graph", 1)(fake)
                edge = torch.autograd.graph.get_gradient_edge(fake) if requires_grad else None
            value = Value(name, TensorMeta.of(fake), requires_grad=requires_grad)
            if isinstance(real, torch.nn.Parameter) or path.startswith("self."):  # how transforms tell a module's state
                value.tags.add(ProxyTag.STATIC_MEMORY_LOCATION)
            self.inputs[id(real)] = Input(real, fake, value, path, edge, fake.grad_fn)
        return self.inputs[id(real)]

    def symbol_numbers(self) -> list[Number]:
        """The symbols as they were made, whatever tracing has since learnt about them."""
        examples = [(first_name_of(symbol), symbol.node.hint) for symbol in self.symbols.values()]
        return [*(Number(name, (name,), example) for name, example in examples), *self.floats]

    def conditions(self) -> str | None:
        """What tracing assumed about the symbols, as code that calls them L['t0'], L['t1'], ..."""
        return self.shape_env.produce_guards_expression(list(self.symbols.values())) if self.symbols else None


def _drop(record: logging.LogRecord) -> bool:
    return False


def _check_plain(tensor: torch.Tensor, path: str) -> None:
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(f"{path} is not initialized yet. Call the lazy module once before compiling it.")
    if kind.__name__ == "DTensor":
        raise UnsupportedError(f"{path} is a DTensor. Under fully_shard, compile each block that has its own.")
    overrides = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or (
        kind.__torch_function__ is not NO_TORCH_FUNCTION
        and kind.__torch_function__.__func__ is not torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    )
    if overrides and kind is not FakeTensor:
        raise UnsupportedError(
            f"{path} is a {kind.__name__}, a tensor subclass with ops of its own. Pass a plain tensor."
        )
    if kind is not FakeTensor and any(getattr(tensor, "names", ())):
        raise UnsupportedError(f"{path} has named dimensions, which a trace cannot hold. Pass {path}.rename(None).")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError(f"{path} is a sparse, nested or quantized tensor. Only dense tensors can be traced.")
