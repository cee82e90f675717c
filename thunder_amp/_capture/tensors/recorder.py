"""Writes down each ATen op that reaches the bottom of the dispatcher, below autocast and autograd."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from thunder_amp._capture.tensors.corrections import corrected
from thunder_amp._capture.tensors.fakes import Fakes, Input
from thunder_amp._capture.tensors.history import History
from thunder_amp._capture.tensors.reentrant import UnderAutocast
from thunder_amp._capture.tensors.views import contiguous_view
from thunder_amp._capture.tensors.writes import data_of, note_write_through_data
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Names, Number, Op, Site, TensorMeta, Value, leaves, map_leaves, tensors_in
from thunder_amp._state import AutocastState
from thunder_amp._torch.autograd import is_functorch_wrapper, running_node, unwrap_functorch
from thunder_amp._torch.dispatch import OpOverload, TorchDispatchMode, no_function_modes
from thunder_amp._torch.overloads import is_random, out_of_place, schema_of
from thunder_amp._torch.storage import storage_of
from thunder_amp._torch.tensors import base_of
from thunder_amp._unobserved import plain_tensors

aten = torch.ops.aten

_CURRENT_GPU = torch.device("cuda")
_BOOKKEEPING = ("prim", "profiler")
# In training these update their running statistics, though their schemas do not say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
_AS_VIEW = {aten.squeeze_, aten.unsqueeze_, aten.t_, aten.transpose_, aten.as_strided_, aten.detach_}


def written_by(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if operator in _BATCH_NORMS:
        written = args[3:5] if args[5] else []
    else:
        written = [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(schema_of(operator).arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    return tensors_in(written)


def _is_cast(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    if operator is not aten._to_copy.default or not isinstance(args[0], torch.Tensor):
        return False
    same_layout = kwargs.get("memory_format") in (None, torch.preserve_format) and not kwargs.get("pin_memory")
    return same_layout and result.device == args[0].device and result.dtype != args[0].dtype


def _has_effect(operator: OpOverload) -> bool:
    """Whether it must run even if nothing uses its results."""
    if operator.namespace not in ("aten", "prims"):
        return True
    # Attention is random only with dropout, and then its result is used.
    return is_random(operator) and "attention" not in operator.__name__


def _layout(fake: torch.Tensor) -> list[Any]:
    return [*fake.shape, *(fake.stride() if fake.layout is torch.strided else ())]


def _differ(layout: list[Any], earlier: list[Any]) -> bool:
    """Both are named only now, since an op in between may have taught torch that two symbols are equal."""
    return list(map(Number.of, layout)) != list(map(Number.of, earlier))


class Outside(Protocol):
    """What the recorder needs to know of the call and its real tensors."""

    def input_for(self, real: torch.Tensor) -> Input: ...
    def require_no_offset(self, source: Input) -> None: ...
    def op_site(self) -> Site: ...


class Recorder(TorchDispatchMode):
    def __init__(self, fakes: Fakes, names: Names, outside: Outside) -> None:
        super().__init__()
        self.fakes, self.names = fakes, names
        self.ops: list[Op] = []
        self.history = History()
        self.autocast: AutocastState | None = None  # at the current torch call; down here torch has switched it off
        self._outside = outside
        # Holding each fake keeps its id from being reused.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._defined_symbols: set[str] = set()
        self._data: set[int] = set()  # the ids of the fakes that `.data` has given

    def site(self) -> Site:
        return self._outside.op_site()

    def fake(self, value: Any) -> Any:
        """The stand-in for a real tensor; any other value as it is."""
        if not isinstance(value, torch.Tensor) or self.fakes.owns(value):
            return value
        if is_functorch_wrapper(value):
            return value
        source = self._outside.input_for(value)
        self._values.setdefault(id(source.fake), (source.fake, source.value))
        return source.fake

    def name_of(self, value: Any) -> Any:
        """What stands for `value` in the trace."""
        if not isinstance(value, torch.Tensor):
            return Number.of(value)
        while is_functorch_wrapper(value):  # inside vmap or grad
            value = unwrap_functorch(value)
        fake = self.fake(value)
        if id(fake) not in self._values:
            raise UnsupportedError("A tensor was made in a way that torch's dispatcher does not show.")
        return self._values[id(fake)][1]

    def named_fakes(self) -> list[tuple[torch.Tensor, Value]]:
        """Every fake so far, with its latest name."""
        return list(self._values.values())

    def define(self, value: Any) -> Any:
        """Give a name to the result of an op."""
        if not isinstance(value, torch.Tensor):
            number = Number.of(value)
            is_new = isinstance(number, Number) and number.is_unknown_symbol
            return number if is_new and self._define_symbol(number) else None
        named = Value(self.names.numbered(), TensorMeta.of(value))
        self._values[id(value)] = value, named
        return named

    def _define_symbol(self, number: Number) -> bool:
        is_new = number.name not in self._defined_symbols
        self._defined_symbols.add(number.name)
        self.names.taken.add(number.name)
        return is_new

    def emit(self, target: Callable[..., Any], args: Sequence[Any], output: Any, **more: Any) -> None:
        """Record a call of something other than an operator."""
        with no_function_modes():
            self.ops.append(Op.call(target, map_leaves(self.name_of, args), output, site=self.site(), **more))
            self.history.note(self.ops[-1], args)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Op]]:
        """Record into a new list for a while."""
        outer, self.ops = self.ops, []
        try:
            yield self.ops
        finally:
            self.ops = outer

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with no_function_modes():
            if operator.namespace in _BOOKKEEPING:
                return operator(*args, **(kwargs or {}))
            return self._record(operator, args, kwargs or {})

    def _record_constant(self, real: torch.Tensor) -> torch.Tensor:
        """`torch.tensor([...])` has made it. The trace keeps it, and each call gets a clone."""
        fake: torch.Tensor = aten.lift_fresh.default(real)
        with plain_tensors():  # its memory may be an array's, which can change
            kept = real.clone()
        self.ops.append(Op.call(aten.clone.default, (self.name_of(kept),), self.define(fake), site=self.site()))
        return fake

    def _record(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is aten.lift_fresh.default and not self.fakes.owns(args[0]):
            return self._record_constant(args[0])
        self._refuse_real_history(operator, (args, kwargs))
        args, kwargs = map_leaves(self.fake, (args, kwargs))
        named_args, named_kwargs = map_leaves(self.name_of, (args, kwargs))
        names_by_storage = {storage_of(x): self.name_of(x).name for x in tensors_in((args, kwargs))}
        written = written_by(operator, args, kwargs)
        mutates = tuple(self.name_of(x).name for x in written)
        before = [_layout(x) for x in written]

        if operator is aten.as_strided.default and len(args) > 3 and args[3] is not None:
            self.require_no_offset(args[0])
        target = UnderAutocast.wrap(operator, self.autocast, self.site)
        with self.fakes.python_kernels():
            if (result := contiguous_view(operator, args)) is None:
                result = (target.on_fakes if isinstance(target, UnderAutocast) else target)(*args, **kwargs)
            result = corrected(operator, args, result)

        if operator is aten.detach.default:  # the trace runs without autograd, so the old name will do
            self._values[id(result)] = result, named_args[0]
            if self._is_data(args[0]):
                self.note_data(result)
            return result
        reshaped = [x for x, old in zip(written, before, strict=True) if _differ(_layout(x), old)]
        self._refuse_reshaped_inputs(operator, reshaped)
        if operator.overloadpacket in _AS_VIEW:
            target, mutates, written = out_of_place(operator), (), []
        resized = [x for x in tensors_in(result) if any(x is y for y in reshaped)]
        aliases = self._aliases_for_write(written, resized)
        if kwargs.get("device") == _CURRENT_GPU and isinstance(result, torch.Tensor):
            named_kwargs["device"] = result.device  # the function may have chosen it, with `torch.cuda.device`
        output = map_leaves(self.define, result)
        keep = _has_effect(operator) or (result is None and not mutates)
        views = {
            named.name: names_by_storage[storage_of(x)]
            for x, named in zip(leaves(result), leaves(output), strict=True)
            if isinstance(x, torch.Tensor) and storage_of(x) in names_by_storage
        }
        if _is_cast(operator, args, kwargs, result):
            op = Op.cast(named_args[0], output, site=self.site())
        else:
            name = self.names.like(f"{operator}_autocast") if isinstance(target, UnderAutocast) else None
            effects = {"mutates": mutates, "views": views, "keep": keep}
            op = Op.call(target, named_args, output, named_kwargs, name=name, site=self.site(), **effects)
            op = op.renamed(aliases)
        if op.outputs or op.keep or op.mutates:
            self.ops.append(op)
            self.history.note(op, (args, kwargs))
        self._read_new_sizes(op)
        return result

    def require_no_offset(self, fake: torch.Tensor) -> None:
        """The fake of an input begins where its storage does, and an absolute offset into it relies on that."""
        for source in self.fakes.inputs_under(fake):
            self._outside.require_no_offset(source)

    def note_data(self, fake: torch.Tensor) -> None:
        """`fake` is some tensor's `.data`, and so has a count of writes of its own."""
        self._data.add(id(fake))

    def _is_data(self, fake: torch.Tensor) -> bool:
        return bool(self._data) and id(base_of(fake)) in self._data and fake.layout is torch.strided

    def _aliases_for_write(self, written: list[torch.Tensor], resized: list[torch.Tensor]) -> dict[str, Value]:
        """What an op writes into in place of some of its arguments, by their names.

        The old name of a resized tensor may be read later, and must keep its shape. And a write through an input's
        `.data` must not count as one into the input, which an earlier call may have saved for its backward.
        """
        aliases = {}
        for fake in written:
            target: Callable[..., Any] | None = aten.detach.default if any(fake is x for x in resized) else None
            if self._is_data(fake):
                note_write_through_data(fake)
                target = data_of if self.fakes.inputs_under(fake) else target
            if target is not None:
                old = self.name_of(fake)
                alias = aliases[old.name] = Value(self.names.numbered(), old.meta)
                self.ops.append(Op.call(target, (old,), alias, site=self.site(), views={alias.name: old.name}))
        return aliases

    def _refuse_real_history(self, operator: OpOverload, arguments: Any) -> None:
        """A call that no function mode sees brings real tensors. Autograd has then passed their fakes by."""
        is_recomputing = running_node() is not None  # a checkpoint's second run, of which autograd keeps only values
        if torch.is_grad_enabled() and operator is not aten.detach.default and not is_recomputing:
            for tensor in tensors_in(arguments):
                if tensor.requires_grad and self.fake(tensor) is not tensor:
                    path = self.fakes.inputs[id(tensor)].path
                    raise UnsupportedError(f"{path} is used in a call that hides its gradient from tracing.")

    def _refuse_reshaped_inputs(self, operator: OpOverload, reshaped: list[torch.Tensor]) -> None:
        for fake in reshaped:
            for source in self.fakes.inputs.values():
                if source.fake is fake:
                    raise UnsupportedError(f"{operator} changes the shape of {source.path} in place.")

    def _read_new_sizes(self, op: Op) -> None:
        """Sizes that depend on tensor values, such as that of `nonzero`, are read off the result."""
        for value in op.outputs:
            for dim, size in enumerate(value.meta.shape if isinstance(value, Value) else ()):
                if isinstance(size, Number) and size.is_unknown_symbol and self._define_symbol(size):
                    self.ops.append(Op.call(torch.Tensor.size, (value, dim), size, name="size_of", site=op.site))
