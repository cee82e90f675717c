"""The many ways in which people and torch spell a dtype, an op or a module class, each reduced to one."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import Any

import torch

from thunder_amp._torch.dispatch import OpOverloadPacket
from thunder_amp._torch.overloads import operator_behind, qualified_name

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single", "32"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "f16", "half", "16"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
_ROOTS = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "Tensor": torch.Tensor}
_NAMESPACES = {"torch": torch, "torch.nn.functional": torch.nn.functional, "torch.Tensor": torch.Tensor}
_PREFIXED = ("linalg", "special", "fft")  # torch.linalg.norm calls itself linalg_norm
_OPERATOR = re.compile(r"__r?(add|sub|mul|div|truediv|floordiv|mod|pow|matmul|neg|abs)__")
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **{"subtract": "sub", "rsub": "sub", "multiply": "mul", "floordiv": "floor_divide", "mod": "remainder"},
    **{"negative": "neg", "absolute": "abs", "clip": "clamp", "special_expit": "sigmoid", "linalg_matmul": "matmul"},
    **{f"special_{name}": name for name in ("softmax", "log_softmax", "logsumexp", "erf", "expm1", "log1p")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}

CONVERSIONS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "double"})


def near(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices most like `word`, or nothing."""
    choices = list(dict.fromkeys(choices))
    found = [choice for choice in choices if choice.endswith(f".{word}")][:3]
    found += sorted((choice for choice in choices if choice.startswith(word)), key=len)[:1]
    found += difflib.get_close_matches(word, choices, n=3, cutoff=0.55)
    return f" Did you mean {' or '.join(map(repr, list(dict.fromkeys(found))[:3]))}?" if found else ""


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(value: object, key: str) -> torch.dtype:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(
            f"Policy: {value!r}, given for {key!r}, is not one of the dtypes float32 (fp32), bfloat16 (bf16) and "
            f"float16 (fp16, half).{near(name, _DTYPES)}"
        )
    return _DTYPES[name]


def look_up(text: str) -> Any:
    """What a name such as `torch.bmm` or `nn.LayerNorm` stands for. None if it may be a module's path."""
    root, *parts = text.split(".")
    if root not in _ROOTS or not parts:
        return None
    found: Any = _ROOTS[root]
    for index, part in enumerate(parts):
        if not hasattr(found, part):
            if root != "torch":  # a model may well have a submodule called nn
                return None
            owner = ".".join([root, *parts[:index]])
            names = [f"{owner}.{name}" for name in dir(found)]
            if hasattr(torch.nn.functional, part):
                names.append(f"torch.nn.functional.{part}")
            raise ValueError(f"Policy: there is no {text}.{near(text, names)}")
        found = getattr(found, part)
    return found


def op_key(op: Any) -> str | None:
    """One dotted name for an op's function, method and operator. None for what is no torch op."""
    op = operator_behind(op)
    op = getattr(op, "overloadpacket", op)
    if isinstance(op, OpOverloadPacket):
        namespace, name = qualified_name(op).split("::")
        return (_key_of(name) if namespace == "aten" else None) or f"torch.ops.{namespace}.{name}"
    home = getattr(getattr(op, "__objclass__", op), "__module__", None) or ""
    is_torchs = callable(op) and not isinstance(op, type) and home.partition(".")[0] in ("torch", "_operator")
    return _key_of(getattr(op, "__name__", "")) if is_torchs else None


@functools.cache
def _key_of(name: str) -> str | None:
    if operator := _OPERATOR.fullmatch(name):
        name = operator[1]
    name = _SYNONYMS.get(name, name)
    prefix, _, rest = name.partition("_")
    if prefix in _PREFIXED and hasattr(getattr(torch, prefix), rest):
        return f"torch.{prefix}.{rest}"
    for path, namespace in {**_NAMESPACES, "torch.ops.aten": torch.ops.aten}.items():
        if name and callable(getattr(namespace, name, None)):
            return f"{path}.{name}"
    return None
