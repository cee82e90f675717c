"""Tensor methods that mean more than their ops: printing, reading values, changing a tensor's identity."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from thunder_amp._capture.tensors import hooks, losses, numbers
from thunder_amp._capture.tensors.host import Host
from thunder_amp._capture.tensors.writes import is_written
from thunder_amp._errors import UnsupportedError, refusal, unguardable, value_needed
from thunder_amp._patches.versions import LINEAR_KEEPS_SYMBOLS
from thunder_amp._torch.autograd import is_functorch_wrapper
from thunder_amp._torch.dispatch import DispatchKey, is_key_excluded
from thunder_amp._torch.tensors import assert_on_device
from thunder_amp._torch.tracing import enter_autocast, exit_autocast, pack_padded_sequence, python_stft

Tensor = torch.Tensor


def _describe(host: Host, fn: Any, tensor: Tensor, *_: Any, **__: Any) -> NoReturn:
    raise unguardable("the text of a tensor")


def _keep_requires_grad_of_input(host: Host, fake: Tensor, requires_grad: bool) -> None:
    is_input = any(source.fake is fake for source in host.recorder.fakes.inputs.values())
    if is_input and fake.requires_grad != requires_grad:
        raise UnsupportedError("requires_grad of a tensor from outside the function is changed.")


def _set_requires_grad(host: Host, fn: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    fake = host.recorder.fake(tensor)
    _keep_requires_grad_of_input(host, fake, requires_grad)
    return tensor if fn(fake, requires_grad) is fake else None


def _read_value(host: Host, fn: Any, tensor: Tensor) -> Any:
    if is_key_excluded(DispatchKey.Python):  # inside a legacy constructor, torch would read the fake's own memory
        raise value_needed()
    try:
        return fn(host.recorder.fake(tensor))
    except GuardOnDataDependentSymNode:
        raise value_needed() from None


def _identity(host: Host, fn: Any, first: Any, *more: Any) -> Any:
    return fn(first, *more)


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.__repr__: _describe,
    Tensor.__format__: _describe,
    Tensor.__hash__: _identity,
    enter_autocast: _identity,  # a region in an FX graph
    exit_autocast: _identity,
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.data.__set__: refusal("Assigning to a tensor's .data"),  # type: ignore[attr-defined]
    Tensor.grad.__set__: refusal("Assigning to a tensor's .grad"),  # type: ignore[union-attr]
    # These go to a tensor's memory past the dispatcher, and a fake has none.
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), refusal("Calling a function for each element")),
    pack_padded_sequence: refusal("Packing sequences, whose sizes depend on the values of their lengths,"),
    Tensor.numpy: refusal("Converting a tensor to NumPy"),
    Tensor.__array__: refusal("Converting a tensor to NumPy"),
    Tensor.__dlpack__: refusal("Exporting a tensor"),
    Tensor.__deepcopy__: refusal("A deep copy of a tensor"),
    Tensor.__reduce_ex__: refusal("Copying or pickling a tensor"),
    Tensor.share_memory_: refusal("Moving a tensor to shared memory"),
    Tensor.data_ptr: refusal("Reading a tensor's address"),
}
HANDLERS.update(hooks.HANDLERS)
HANDLERS.update(dict.fromkeys((Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__), _read_value))


def _first_argument(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["input"]


def _all_float32(*values: Any) -> bool:
    return all(x.dtype is torch.float32 for x in values if isinstance(x, Tensor))


def _projects_strided_input(fn: Any, args: Sequence[Any]) -> bool:
    functional = torch.nn.functional
    is_projection = fn is functional.linear or fn is functional.multi_head_attention_forward
    return is_projection and bool(args) and args[0].ndim > 2 and not args[0].is_contiguous()


def _check_classes(classes: Tensor, count: int) -> None:
    """On fakes `one_hot` is a comparison, which would give a row of zeros where eager raises."""
    if classes.is_cpu and not is_functorch_wrapper(classes):
        assert_on_device(((classes >= 0) & (classes < count)).all(), "one_hot: a class is out of range")


def _is_decided_draw(host: Host, drawn: Tensor, bound: Any) -> bool:
    """`torch.rand([]) < p` has just one answer for a `p` outside (0, 1), as in LayerDrop when it is switched off."""
    is_fresh_draw = id(drawn) in host.uniform and drawn.ndim == 0 and not is_written(drawn)
    return is_fresh_draw and type(bound) in (int, float) and not 0 < bound < 1


def evaluate(host: Host, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `fn` on fakes, in another form where its own would lose a symbol, a check or a known answer."""
    if fn in (Tensor.lt, Tensor.__lt__) and len(args) == 2 and _is_decided_draw(host, *args):
        return torch.tensor(args[1] >= 1, device=args[0].device)
    if fn in (Tensor.detach_, torch.detach_):
        _keep_requires_grad_of_input(host, _first_argument(args, kwargs), False)
    if fn in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and host.recorder.fakes.has_any_symbol:
        return numbers.make_tensor(fn, args, kwargs)
    if fn in (Tensor.__getitem__, Tensor.__setitem__) and host.recorder.fakes.symbols:
        args = (*numbers.select_first(*args[:2]), *args[2:])
    if fn is torch.nn.functional.cross_entropy and len(args) == 2:
        fn = losses.cross_entropy
    if fn is torch.stft and host.recorder.fakes.symbols and _all_float32(*args, *kwargs.values()):
        fn = python_stft  # the C++ one fixes the signal's length; autocast has nothing to cast for either
    if not LINEAR_KEEPS_SYMBOLS and host.recorder.fakes.symbols and _projects_strided_input(fn, args):
        with host.recorder.fakes.python_kernels():
            return fn(*args, **kwargs)
    result = fn(*args, **kwargs)
    if fn is torch.nn.functional.one_hot:
        _check_classes(_first_argument(args, kwargs), result.shape[-1])
    if fn == Tensor.data.__get__:  # type: ignore[attr-defined]
        host.recorder.note_data(result)
    if fn is torch.rand:
        host.uniform[id(result)] = result
    return result
