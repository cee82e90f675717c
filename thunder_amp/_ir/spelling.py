"""How a trace writes its operators and arguments, and what those names stand for when it runs."""

import functools
import keyword
import math
import re
from types import SimpleNamespace
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import Proxy
from thunder.core.symbol import Symbol

from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import quickest

# A cast that no executor has fused stays a prim in the printed trace; these names then make torch run it.
RUNNABLE_CASTS = {
    "prims": SimpleNamespace(convert_element_type=torch.Tensor.to),
    "dtypes": SimpleNamespace(bool8=torch.bool, **{n: x for n, x in vars(torch).items() if isinstance(x, torch.dtype)}),
}


def _literal(value: Any) -> str | None:
    """Code for a value that can be written out."""
    if isinstance(value, Proxy):
        return str(value.name)
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, dtypes.dtype):
        return f"dtypes.{str(value).rpartition('.')[2]}"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    return None


@functools.cache
def operator_symbol(operator: OpOverload) -> Symbol:
    namespace, name, overload = str(operator).split(".")
    parts = [] if namespace == "aten" and name not in ("max", "min", "round", "abs") else [namespace]
    return Symbol("_".join([*parts, name, *([] if overload == "default" else [overload])]), id=str(operator))


ATEN = SimpleNamespace()  # what `aten` is in a trace: the ops that traces use, each in its quickest form


@functools.cache
def aten_name(operator: OpOverload) -> str | None:
    """How a trace calls one of ATen's own operators, such as `aten.addmm` or `aten.add.Tensor`."""
    namespace, name, overload = str(operator).split(".")
    is_reserved = keyword.iskeyword(name) or keyword.iskeyword(overload) or hasattr(functools.partial, overload)
    if namespace != "aten" or is_reserved:
        return None
    if not hasattr(ATEN, name):
        packet = operator.overloadpacket
        setattr(ATEN, name, quickest(packet.default) if "default" in packet.overloads() else functools.partial(packet))
    if overload == "default":
        return f"aten.{name}"
    if not isinstance(holder := getattr(ATEN, name), functools.partial):
        # Unlike a built-in function, a partial can hold the other overloads as attributes. It is slower to call.
        setattr(ATEN, name, holder := functools.partial(holder))
    setattr(holder, overload, quickest(operator))
    return str(operator)


def code_for(value: Any, objects: dict[str, Any]) -> str:
    """What cannot be written out gets a name in `objects`."""
    if (text := _literal(value)) is not None:
        return text
    if isinstance(value, (list, tuple)):
        items = ", ".join(code_for(item, objects) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    name = f"_{re.sub(r'[^A-Za-z]', '', type(value).__name__)}_{id(value):x}"
    objects[name] = value
    return name
