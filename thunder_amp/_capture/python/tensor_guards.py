"""The guards of a tensor from outside."""

from typing import Any

import torch

from thunder_amp._capture.checks import likeness_name
from thunder_amp._capture.python.guards import Guards, Source
from thunder_amp._ir import TensorMeta
from thunder_amp._torch.plain import Likeness


def guard_refused(guards: Guards, source: Source) -> None:
    """Guard what may keep a tensor out of a trace."""
    for name in ("dtype", "device", "layout", "is_nested", "names"):
        if (value := getattr(source.value, name, None)) is not None:
            guards.read(f"{source.variable}.{name}", value, f"{source.path}.{name}")


def guard_input(guards: Guards, source: Source, meta: TensorMeta) -> None:
    """Guard what a trace assumes of a tensor that it computes with."""
    real, variable, path = source.value, source.variable, source.path
    is_fixed = meta.strided and not meta.numbers
    is_member = type(real) is torch.nn.Parameter or (type(real) is torch.Tensor and id(real) in guards.members)
    member = variable if is_fixed and is_member else None
    tensor = variable if is_fixed and not is_member and type(real) is torch.Tensor else None
    if tensor is not None:
        guards.constants[likeness_name(tensor)] = Likeness()

    def fact(code: str, test: str, name: str, old: Any, about_shape: bool = False) -> None:
        text, code = f"{name} of {path} is no longer {guards.named(old)}", f"{variable}.{code}"
        guards.require(f"{code} {test}", text, about_shape=about_shape, now=code, member=member, tensor=tensor)

    fact("dtype", f"is {meta.dtype}", "the dtype", meta.dtype)
    fact("device", f"== {guards.constant(meta.device)}", "the device", meta.device)
    fact("requires_grad", f"is {real.requires_grad}", "requires_grad", real.requires_grad)
    if real.is_complex():
        fact("is_conj()", f"is {real.is_conj()}", "is_conj", real.is_conj())
    is_weight = type(real) is torch.nn.Parameter and real.numel() > 1
    if real.is_complex() or (real.is_floating_point() and not is_weight):
        fact("is_neg()", f"is {real.is_neg()}", "is_neg", real.is_neg())
    if meta.numbers:
        fact("ndim", f"== {len(meta.shape)}", "the rank", len(meta.shape), about_shape=True)
        for method, sizes in (("size", meta.shape), ("stride", meta.strides)):
            for dim, size in enumerate(sizes):
                if guards.is_unbound_symbol(size):
                    guards.bind(size, f"{variable}.{method}({dim})", f"{path}.{method}({dim})")
    fact("shape", f"== {meta.shape}", "the shape", list(meta.shape), about_shape=True)
    fact("stride()", f"== {meta.strides}", "the stride", meta.strides, about_shape=True)
    if real.requires_grad and not isinstance(real, torch.nn.Parameter):  # a Likeness does not cover this
        text = f"is_leaf of {path} is no longer {real.is_leaf}"
        guards.require(f"{variable}.is_leaf is {real.is_leaf}", text, now=f"{variable}.is_leaf")
