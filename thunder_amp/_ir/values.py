"""What the names in a trace stand for: tensors, sizes that vary from call to call, and Python objects."""

import ast
import functools
import keyword
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch
from thunder.core import devices, dtypes
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.trace import TraceCtx, tracectx

from thunder_amp._errors import UnsupportedError
from thunder_amp._torch.storage import is_dense
from thunder_amp._torch.tracing import PythonPrinter

# What the code of a Number may call. These take ints as well as SymInts.
SIZE_FUNCTIONS: dict[str, Any] = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
# Of the symbols that stand for Python floats.
FLOAT_PREFIX = "float_"

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Sizes that depend on tensor values have no example; this stands in where only an estimate is needed.
_UNKNOWN_SIZE = 64
# A kernel works on 64-bit ints and floats. Both hold every int up to this.
_LARGEST_EXACT_INT = 2**53


@functools.lru_cache(maxsize=4096)
def _compiled(code: str) -> CodeType:
    return compile(code, "<a size>", "eval")


@functools.lru_cache(maxsize=4096)
def _steps(code: str) -> list[CodeType]:
    nodes = ast.walk(ast.parse(code))
    return [_compiled(ast.unparse(node)) for node in nodes if isinstance(node, (ast.Name, ast.BinOp, ast.Call))]


class Handle(Proxy):
    """A Python object that one op hands to another, such as the state of a random generator."""

    def __init__(self, name: str) -> None:
        with tracectx(TraceCtx()):
            super().__init__(name)

    def type_string(self) -> str:
        return "object"


class Number(Proxy):
    """A number known only at run time. Its name is Python code over `symbols`, such as `4 * s0`."""

    def __init__(self, code: str, symbols: tuple[str, ...], example: Any = None) -> None:
        with tracectx(TraceCtx()):
            super().__init__(code)
        self.symbols = symbols
        self.example = example  # None if it depends on tensor values

    @staticmethod
    def of(value: Any) -> Any:
        """A Number for a symbolic value; any other value as it is."""
        if not isinstance(value, _SYMBOLIC):
            return value
        node = value.node
        if not node.expr.free_symbols:
            return node.pytype(node.expr)
        symbols = tuple(sorted(symbol.name for symbol in node.expr.free_symbols))
        return Number(PythonPrinter().doprint(node.expr), symbols, node.hint)

    @property
    def is_unknown_symbol(self) -> bool:
        """Whether it is a bare symbol that some op's result defines."""
        return self.example is None and self.symbols == (self.name,)

    def evaluate(self, symbols: Mapping[str, Any]) -> Any:
        return eval(_compiled(self.name), SIZE_FUNCTIONS, symbols)

    def is_exact_in_kernels(self, symbols: Mapping[str, Any]) -> bool:
        """Whether no step of working it out needs Python's unbounded ints."""
        results = [eval(step, SIZE_FUNCTIONS, symbols) for step in _steps(self.name)]
        return all(abs(result) <= _LARGEST_EXACT_INT for result in results if isinstance(result, int))

    def type_string(self) -> str:
        return "number"

    def __repr__(self) -> str:
        return str(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and other.name == self.name

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name)


Size = int | Number


def _example(size: Size) -> int:
    if isinstance(size, int):
        return size
    return _UNKNOWN_SIZE if size.example is None else size.example


def _symbols(size: Size) -> set[str]:
    return set() if isinstance(size, int) else set(size.symbols)


@dataclass(frozen=True)
class TensorMeta:
    """A tensor without its data, as eager would lay it out."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    strided: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorMeta":
        strided = tensor.layout is torch.strided
        strides = tuple(map(Number.of, tensor.stride())) if strided else ()
        return cls(tuple(map(Number.of, tensor.shape)), strides, tensor.dtype, tensor.device, strided)

    def to(self, dtype: torch.dtype) -> "TensorMeta":
        return replace(self, dtype=dtype)

    @property
    def numbers(self) -> list[Number]:
        return [size for size in (*self.shape, *self.strides) if isinstance(size, Number)]

    @property
    def example_shape(self) -> tuple[int, ...]:
        return tuple(map(_example, self.shape))

    def example(self) -> torch.Tensor:
        """An empty tensor like that of the call that was traced. Ask for it under a fake mode."""
        strides = tuple(map(_example, self.strides))
        return torch.empty_strided(self.example_shape, strides, dtype=self.dtype, device=self.device)

    @property
    def numel(self) -> int:
        """For varying sizes, that of the call that was traced."""
        return math.prod(self.example_shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        strides = [_example(stride) for stride, size in zip(self.strides, self.shape, strict=False) if size != 1]
        return self.dense and strides == sorted(strides, reverse=True)

    @property
    def dense(self) -> bool:
        if not (self.strided and is_dense(self.example_shape, tuple(map(_example, self.strides)))):
            return False
        # `x[:, :k]` has no gaps in a call where `k` is the whole width. But its stride does not vary with `k`.
        dims = [(stride, size) for stride, size in zip(self.strides, self.shape, strict=True) if size != 1]
        inner_symbols: set[str] = set()
        for stride, size in sorted(dims, key=lambda dim: tuple(map(_example, dim))):
            if _symbols(stride) != inner_symbols:
                return False
            inner_symbols |= _symbols(size)
        return True

    def evaluate(self, symbols: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The shape and the strides, given the symbols' values."""
        shape, strides = (
            [size.evaluate(symbols) if isinstance(size, Number) else size for size in sizes]
            for sizes in (self.shape, self.strides)
        )
        return shape, strides


class Value(TensorProxy):
    """A tensor in a trace."""

    def __init__(self, name: str, meta: TensorMeta, *, requires_grad: bool = False) -> None:
        try:
            device, dtype = devices.to_device(meta.device), dtypes.to_dtype(meta.dtype)
        except (KeyError, ValueError, RuntimeError) as error:
            raise UnsupportedError(
                f"Thunder's traces cannot hold a {meta.dtype} tensor on {meta.device}: they know the devices cpu, cuda "
                "and meta, and torch's usual dtypes. Run this part without thunder_amp."
            ) from error
        with tracectx(TraceCtx()):
            super().__init__(name, shape=meta.example_shape, device=device, dtype=dtype, requires_grad=requires_grad)
        self.meta = meta

    def type_string(self) -> str:
        return f"{self.device.device_str()} {self.dtype.shortname()}{list(self.meta.shape)}"


Named = Value | Number | Handle


class Names:
    """Hands out the names of one compilation, forward and backward."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def numbered(self, prefix: str = "t") -> str:
        while (name := f"{prefix}{self._counts[prefix]}") in self.taken:
            self._counts[prefix] += 1
        self.taken.add(name)
        return name

    def for_tensor(self, path: str) -> str:
        """`t_h_0_attn_weight` for `self.transformer.h.0.attn.weight`: what all layers have in common is left out."""
        parts = path.removeprefix("self.").split(".")
        first_number = next((index for index, part in enumerate(parts) if part.isdigit()), 0)
        return self.like("_".join(["t", *parts[max(first_number - 1, 0) :]]))

    def like(self, text: str) -> str:
        """A free name that reads like `text`."""
        name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
        if name in self.taken or keyword.iskeyword(name):
            return self.numbered(f"{name}_")
        self.taken.add(name)
        return name
