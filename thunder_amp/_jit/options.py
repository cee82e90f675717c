"""The options of `jit`, checked when it is called rather than at the first compilation."""

import copy
import difflib
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import thunder
from thunder.common import CompileData
from thunder.core.options import CACHE_OPTIONS, SHARP_EDGES_OPTIONS
from thunder.core.transform_common import Transform

from thunder_amp._cache import Lifetime
from thunder_amp._errors import UnsupportedError
from thunder_amp._fusion import Backend, choose, thunder_executor
from thunder_amp._policy import Policy
from thunder_amp._transforms import AutocastTransform

# Thunder's switches for passes that do not run here. They are accepted, so that a call of thunder.jit keeps working.
_WITHOUT_EFFECT = (
    "skip_inplace_alias_updates",
    "disable_inplace_copy_check",
    "fusion_type",
    "auto_recompute_intermediates",
)
OUR_OPTIONS = ("weight_cache", "policy", "max_compilations", "fullgraph", "dynamic", "background")
_THUNDERS = ("executors", "transforms", "cache", "sharp_edges", "disable_torch_autograd", "debug_options", "langctx")
_CHOICES = {
    "weight_cache": typing.get_args(Lifetime),
    "cache": ("constant values", "symbolic values", "same input", "no caching"),
    "sharp_edges": ("allow", "warn", "error"),
}
_TYPES = {
    **dict.fromkeys(("fullgraph", "dynamic", "background", "disable_torch_autograd"), bool),
    "debug_options": thunder.DebugOptions,
}
# Tells a function that got our transform by default from one whose author asked for it.
DEFAULT_TRANSFORM = AutocastTransform()


@dataclass(frozen=True)
class Options:
    given: Mapping[str, Any]  # as `checked` returned them, for copies and pickles
    backends: Sequence[Backend]
    transforms: Sequence[Transform]
    weight_cache: Lifetime
    policy: Policy | None
    max_compilations: int
    fullgraph: bool  # whether what cannot be traced is an error, instead of running eagerly
    dynamic: bool | None  # whether the arguments' sizes are symbols from the start, never, or once they have changed
    background: bool  # whether calls run unfused instead of waiting for kernels
    data: CompileData

    @classmethod
    def parse(cls, fn: Any, given: Mapping[str, Any]) -> "Options":
        given = checked(given)
        backends = choose(given.get("executors"))
        data = CompileData(
            fn=fn,
            langctx=given.get("langctx"),
            executors_list=(*(thunder_executor(backend.name) for backend in backends), *thunder.get_always_executors()),
            cache_option=given.get("cache"),
            sharp_edges=given.get("sharp_edges"),
            using_jit=True,
            disable_preprocessing=True,
            disable_torch_autograd_support=given.get("disable_torch_autograd", False),
            compile_options={name: value for name, value in given.items() if name not in _THUNDERS},
            debug_options=given.get("debug_options"),
        )
        data.transforms = _transforms(given.get("transforms") or ())
        return cls(
            given=given,
            backends=backends,
            transforms=data.transforms,
            weight_cache=given.get("weight_cache", "auto"),
            policy=given.get("policy"),
            max_compilations=given.get("max_compilations", 8),
            fullgraph=bool(given.get("fullgraph")) or data.sharp_edges is SHARP_EDGES_OPTIONS.ERROR,
            dynamic=_dynamic(given),
            background=given.get("background", False),
            data=data,
        )

    def detached(self) -> "Options":
        """Without the function or module, for a trace that may outlive it."""
        data = copy.copy(self.data)
        data.fn = None
        return replace(self, data=data)


def _dynamic(given: Mapping[str, Any]) -> bool | None:
    """Thunder's `cache` says the same in other words."""
    dynamic: bool | None = given.get("dynamic")
    if (cache := given.get("cache")) is None:
        return dynamic
    implied = cache == "symbolic values"
    if dynamic is (not implied) and cache != "no caching":
        raise ValueError(f"dynamic={dynamic} contradicts cache={cache!r}. Pass only one of them.")
    return implied if dynamic is None else dynamic


def is_option(name: str) -> bool:
    return name in (*OUR_OPTIONS, *_THUNDERS, *_WITHOUT_EFFECT) or name.startswith("nv_")


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options without those that are None, which stands for the default. Raises for a wrong name or value."""
    for name in given:
        if not is_option(name):
            near = difflib.get_close_matches(name, (*OUR_OPTIONS, *_THUNDERS), n=1)
            raise TypeError(f"jit() has no option {name!r}." + (f" Did you mean {near[0]!r}?" if near else ""))
    return {name: _checked_value(name, value) for name, value in given.items() if value is not None}


def _checked_value(name: str, value: Any) -> Any:
    if name in _CHOICES:
        text = value.name if isinstance(value, (CACHE_OPTIONS, SHARP_EDGES_OPTIONS)) else str(value)
        choice = text.strip().lower().replace("_", " ")
        if choice not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}")
        return choice
    if name in _TYPES and not isinstance(value, _TYPES[name]):
        raise TypeError(f"{name} must be a {_TYPES[name].__name__}, not {value!r}")
    if name == "max_compilations" and (type(value) is not int or value < 1):
        raise ValueError(f"max_compilations must be a positive int, not {value!r}")
    if name == "transforms" and not isinstance(value, Sequence):
        raise TypeError(f"transforms must be a list, not {value!r}")
    if name == "policy":
        return Policy(value)  # the user's mapping may change later
    if name == "executors":
        choose(value)
    return value


def _transforms(given: Sequence[Any]) -> list[Transform]:
    """Ours first and once, since the others should see the casts."""
    for transform in given:
        if not isinstance(transform, Transform):
            raise TypeError(f"transforms must hold instances of thunder.Transform, not {transform!r}")
        if type(transform).transform_module is not Transform.transform_module:
            raise UnsupportedError(
                f"{type(transform).__name__} changes a ThunderModule's parameters, and a module compiled by "
                "thunder_amp shares the original's. Change the module itself before compiling it."
            )
    ours = [transform for transform in given if isinstance(transform, AutocastTransform)] or [DEFAULT_TRANSFORM]
    return [ours[0], *(transform for transform in given if not isinstance(transform, AutocastTransform))]
