"""Torch calls that fake tensors cannot follow. Each stays one call in the trace, which autograd differentiates live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Handle, Op, Site, TensorMeta
from thunder_amp._patches import versions
from thunder_amp._state import AutocastState
from thunder_amp._torch import pytree
from thunder_amp._torch.homes import HIGHER_ORDER
from thunder_amp._torch.storage import shares_memory, strided_zeros
from thunder_amp._torch.tensors import write_count
from thunder_amp._torch.tracing import cudnn_rnn
from thunder_amp._unobserved import plain_tensors

# Their fused kernels pick a back end by looking at memory, and keep workspaces that only autograd knows of.
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, cudnn_rnn)
# Their kernels go by the flags of torch's backends. A trace runs with the caller's, so a call needs its own put back.
_READ_FLAGS = {
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution"),
    *("index_put", "scatter_add", "scatter_reduce", "index_add"),
}


class Tape(NamedTuple):
    """The tensors of one call, joined by a live autograd graph."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


def always(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is not even tried on fakes."""
    if fn in (torch.cumprod, torch.Tensor.cumprod):
        return not versions.FAKE_CUMPROD_IS_EAGERS
    # Dynamo would for ever skip a function that it met under our modes. Its `__module__` may be plain `torch`.
    return fn in _RECURRENT or (isinstance(fn, FunctionType) and fn.__globals__["__name__"].startswith(HIGHER_ORDER))


def reads_flags(op: Op) -> bool:
    name = getattr(getattr(op.target, "overloadpacket", None), "__name__", "")
    # With deterministic algorithms, `empty` and its like fill their results. Inside another call that does not show.
    is_filled = "empty" in name and name == op.site.call and torch.are_deterministic_algorithms_enabled()
    return is_filled or name in _READ_FLAGS


@dataclass
class OpaqueCall:
    fn: Callable[..., Any]
    constants: list[Any]  # the flat arguments, with None for the tensors
    slots: list[int]
    spec: pytree.TreeSpec
    autocast: AutocastState
    needs_grad: list[bool]
    site: Site
    results: Sequence[TensorMeta] = ()
    written: Sequence[int] = ()  # the tensors that it writes into

    def evaluate(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        inputs = [x.detach().requires_grad_() if flag else x for x, flag in zip(tensors, self.needs_grad, strict=True)]
        return inputs, self.run(inputs)

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The call as the user made it, so that its results continue the history of `tensors`."""
        arguments = list(self.constants)
        for slot, tensor in zip(self.slots, tensors, strict=True):
            arguments[slot] = tensor
        args, kwargs = pytree.tree_unflatten(arguments, self.spec)
        with self.autocast.applied(), torch.set_grad_enabled(any(self.needs_grad)):
            return self.fn(*args, **kwargs)

    def forward(self, *tensors: torch.Tensor) -> tuple[Tape, list[torch.Tensor]]:
        # Hooks of an enclosing checkpoint would count what this graph saves as their own.
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            inputs, result = self.evaluate(tensors)
        outputs = [x for x in pytree.tree_leaves(result) if x is not None]
        if [(tuple(x.shape), x.dtype) for x in outputs] != [(meta.shape, meta.dtype) for meta in self.results]:
            raise UnsupportedError(f"{self.site}: the shape of {self.site.call}'s result depends on tensor values.")
        return Tape(inputs, outputs), [x.detach() for x in outputs]

    def backward(self, tape: Tape, *cotangents: torch.Tensor | None) -> Sequence[torch.Tensor]:
        inputs = [x for x, flag in zip(tape.inputs, self.needs_grad, strict=True) if flag]
        pairs = [(y, g) for y, g in zip(tape.outputs, cotangents, strict=True) if g is not None and y.requires_grad]
        outputs, cotangents = [y for y, _ in pairs], tuple(g for _, g in pairs)
        grads = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, materialize_grads=True)  # type: ignore[arg-type]
        return [g.contiguous() for g in grads]


def _pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), write_count(tensor)


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = packed
    if write_count(tensor) != version:  # autograd leaves this check to the hooks
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{tensor.dtype}{list(tensor.shape)} is at version {write_count(tensor)}; "
            f"expected version {version} instead."
        )
    return tensor


def _empty(recorder: Recorder, metas: Sequence[TensorMeta]) -> list[torch.Tensor]:
    with recorder.fakes.scratch():
        return [torch.empty_strided(*m.evaluate({}), dtype=m.dtype, device=m.device) for m in metas]


class OpaqueFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, call: OpaqueCall, differentiable: list[bool], *fakes: torch.Tensor
    ) -> Any:
        outputs = _empty(recorder, call.results)
        ctx.recorder, ctx.call, ctx.tape, ctx.fakes = recorder, call, Handle(recorder.names.numbered("tape")), fakes
        ctx.name = recorder.names.like(f"opaque_{call.site.call}")
        output = ctx.tape, [recorder.define(x) for x in outputs]
        mutates = tuple(recorder.name_of(fakes[index]).name for index in call.written)
        recorder.emit(call.forward, fakes, output, name=ctx.name, keep=True, mutates=mutates)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, flag in zip(outputs, differentiable, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        recorder, call = ctx.recorder, ctx.call
        with recorder.fakes.scratch():
            grads = [x.new_empty(x.shape) if flag else None for x, flag in zip(ctx.fakes, call.needs_grad, strict=True)]
            output = [recorder.define(x) for x in grads if x is not None]
        recorder.emit(call.backward, (ctx.tape, *cotangents), output, name=recorder.names.like(f"{ctx.name}_backward"))
        return None, None, None, *grads


def _fixed(value: Any) -> Any:
    if type(value) is torch.SymInt:
        return int(value)
    return float(value) if type(value) is torch.SymFloat else value


def _sample(recorder: Recorder, fake: torch.Tensor) -> torch.Tensor:
    """A real tensor like `fake`: the caller's own values where it is an input."""
    shape, strides = [int(size) for size in fake.shape], [int(stride) for stride in fake.stride()]
    for source in recorder.fakes.inputs.values():
        if source.fake is fake:
            return source.real.detach().clone()
    sample = strided_zeros(shape, strides, fake.dtype, fake.device)
    if sample.is_floating_point() and 0 not in strides and sample.itemsize > 1:
        sample.uniform_(0.1, 0.9)  # within most domains, and no singular matrix
    return sample


def record(
    recorder: Recorder,
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    cause: Exception | None,
) -> Any:
    """Record `fn` as one call. A trial on real tensors gives its results' shapes, or eager's own error."""
    flat, spec = pytree.tree_flatten((list(args), kwargs))
    slots = [slot for slot, x in enumerate(flat) if isinstance(x, torch.Tensor)]
    fakes = [flat[slot] for slot in slots]
    needs_grad = [torch.is_grad_enabled() and x.requires_grad for x in fakes]
    value_dependent = UnsupportedError(
        f"{name} needs the values of a tensor, which are not known while tracing; so does any control flow that "
        f"depends on them."
    )
    if cause is not None and not recorder.fakes.have_values:
        raise cause
    autocast = replace(AutocastState.read(), cache_enabled=False)
    gpus = {x.device for x in fakes if x.is_cuda}
    with plain_tensors(), torch.random.fork_rng(gpus):
        try:
            constants = [None if isinstance(x, torch.Tensor) else _fixed(x) for x in flat]
            samples = [_sample(recorder, x) for x in fakes]
        except GuardOnDataDependentSymNode:
            raise value_dependent from cause
        call = OpaqueCall(fn, constants, slots, spec, autocast, needs_grad, recorder.site())
        counts = [write_count(x) for x in samples]
        try:
            _, result = call.evaluate(samples)
        except Exception as error:
            # If the fakes stumbled over values, this may be the fault of the made-up ones.
            if isinstance(cause, GuardOnDataDependentSymNode):
                raise value_dependent from error
            raise error from None
        results, result_spec = pytree.tree_flatten(result)
        if not all(x is None or isinstance(x, torch.Tensor) for x in results):
            raise value_dependent from cause
        tensors = [x for x in results if x is not None]
        if any(x.layout is not torch.strided or x.is_nested for x in tensors):
            raise UnsupportedError(f"{name} makes a tensor that is not dense, which cannot be traced.") from cause
        call.written = [index for index, x in enumerate(samples) if write_count(x) != counts[index]]
        if (call.written and any(needs_grad)) or any(shares_memory(x, y) for x in samples for y in tensors):
            raise UnsupportedError(
                f"Fake tensors cannot follow {name}, and it cannot run as one call either, since it returns the memory "
                f"of an argument or writes into one under autograd."
            ) from cause
        call.results = [TensorMeta.of(x) for x in tensors]
        differentiable = [x.requires_grad for x in tensors]
    outputs = iter(OpaqueFunction.apply(recorder, call, differentiable, *fakes))
    torch.autograd.graph.increment_version([fakes[index] for index in call.written])
    return pytree.tree_unflatten([None if x is None else next(outputs) for x in results], result_spec)
