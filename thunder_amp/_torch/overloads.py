"""An operator's schema and name, and its siblings."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from thunder_amp._torch.dispatch import OpOverload, OpOverloadPacket, has_kernel

NO_REDUCTION, MEAN, SUM = range(3)  # ATen's codes for the reductions of a loss

schema_of = attrgetter("_schema")
qualified_name = attrgetter("_qualified_op_name")  # a packet's, such as "aten::add"
functional = torch._C._nn  # the C functions of `torch.nn.functional`, whoever has patched that

# They have siblings, but their own arguments lead torch's function of that name back to them.
_TOLD_APART = {
    *("aten::add.Tensor", "aten::sub.Tensor", "aten::mul.Tensor", "aten::transpose.int"),
    *("aten::addmm", "aten::bmm", "aten::mm", "aten::copy_", "aten::index_copy_"),
}


def quickest(operator: OpOverload) -> Callable[..., Any]:
    """What does the operator's work, on its arguments, in the least time.

    `torch.ops` boxes the arguments and results, which takes longer than many a small op. Torch's own functions do not.
    """
    return _function_for(operator) or operator._op


def _function_for(operator: OpOverload) -> Callable[..., Any] | None:
    packet, names = operator.overloadpacket, [name for name, _ in _parameters(operator)]
    # The functions' defaults for these are not the operators': the caller's device, and no reduction at all.
    if operator.namespace != "aten" or "device" in names or "reduction" in names:
        return None
    if any(str(argument.type) == "List[Optional[Tensor]]" for argument in operator._schema.arguments):
        return None  # the functions take no None among indices
    siblings = [x for x in (getattr(packet, name) for name in packet.overloads()) if not _takes_out(x)]
    if siblings != [operator] and operator.name() not in _TOLD_APART:
        return None
    homes = [torch._C._VariableFunctions, functional, *([torch._C.TensorBase] if names[:1] == ["self"] else [])]
    return next(filter(callable, (getattr(home, packet.__name__, None) for home in homes)), None)


def _takes_out(operator: OpOverload) -> bool:
    return any(argument.is_out for argument in operator._schema.arguments)


def operator_behind(fn: Any) -> Any:
    """The operator of what `torch.library.custom_op` returns; anything else as it is."""
    return getattr(fn, "_opoverload", fn)


def _parameters(operator: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments]


def _overload_with(parameters: list[tuple[str, str]], packet: OpOverloadPacket) -> OpOverload | None:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if _parameters(overload) == parameters), None)


def out_variant(operator: OpOverload) -> OpOverload | None:
    """The overload with the same arguments and `out=`, if the CPU has a kernel that really writes there."""
    found = _overload_with([*_parameters(operator), ("out", "Tensor")], operator.overloadpacket)
    return found if found is not None and has_kernel(found.name(), "CPU") else None


@functools.cache
def out_of_place(operator: OpOverload) -> Any:
    """The ATen operator that takes the same arguments as an in-place one, or None. Overloads' names do not pair up."""
    name = operator.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if operator.namespace == "aten" and name.endswith("_") else None
    return None if packet is None else _overload_with(_parameters(operator), packet)


def is_attention(target: Any) -> bool:
    """Whether it is one of the kernels of `scaled_dot_product_attention`, or the backward of one."""
    return isinstance(target, OpOverload) and target.name().startswith("aten::_scaled_dot_product")


def is_pointwise(target: Any) -> bool:
    return torch.Tag.pointwise in getattr(target, "tags", ())


def is_random(target: Any) -> bool:
    """Whether it is an operator that may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
