"""The options of a call of `thunder.jit`: whether they need stock Thunder, and what each side is given."""

import difflib
from collections.abc import Mapping
from typing import Any

import thunder
from thunder.extend import TemporaryExecutor

from thunder_amp._fusion import is_known, is_ours_alone
from thunder_amp._install.transforms import needs_thunders_symbols, prunes_the_prologue
from thunder_amp._jit import OUR_OPTIONS, is_option
from thunder_amp._transforms import AutocastTransform

_TORCH_LANGUAGE = (None, "torch", thunder.core.langctxs.Languages.TORCH)


def need_for_stock(options: Mapping[str, Any]) -> str | None:
    """Why only stock Thunder can serve these options, if that is so."""
    if any(name in options for name in OUR_OPTIONS):
        return None  # it was written for us, and gets our clear errors
    options = for_us(options)
    executors = thunder.get_default_executors() if options.get("executors") is None else _listed(options["executors"])
    for executor in (*executors, *thunder.get_always_executors()):
        if not is_known(executor):
            return f"The executor {getattr(executor, 'name', executor)!r} claims Thunder's own symbols."
    for transform in _listed(options.get("transforms")):
        if needs_thunders_symbols(transform):
            return f"{type(transform).__name__} works on Thunder's own symbols or modules."
    language = options.get("langctx")
    if language not in _TORCH_LANGUAGE and getattr(language, "name", None) != "torch":
        return f"It is written for the language {language}."
    return None


def for_us(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without what means nothing here. Thunder takes any option, so only one that looks like a slip is an error."""
    kept = {
        name: value
        for name, value in options.items()
        if is_option(name) or difflib.get_close_matches(name, (*OUR_OPTIONS, "executors", "transforms"), cutoff=0.8)
    }
    if transforms := _listed(kept.get("transforms")):
        kept["transforms"] = [x for x in transforms if not prunes_the_prologue(x)]
    if executors := _listed(kept.get("executors")):
        # A recipe lists None for an nvFuser that is missing, and an executor for lookasides even if it has none.
        kept["executors"] = [x for x in executors if x is not None and not _is_blank(x)] or None
    return kept


def for_stock(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is ours. `add_transform` passes that on from a function that we compiled."""
    kept = {name: value for name, value in options.items() if name not in OUR_OPTIONS}
    kept["transforms"] = [x for x in _listed(kept.get("transforms")) if not isinstance(x, AutocastTransform)]
    if executors := _listed(kept.get("executors")):
        others = [x for x in executors if x is not None and not is_ours_alone(x)]
        defaults = thunder.get_default_executors() if len(others) < len(executors) else ()
        kept["executors"] = list(dict.fromkeys((*defaults, *others)))
    return kept


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else []


def _is_blank(executor: Any) -> bool:
    return type(executor) is TemporaryExecutor and not executor._lookasides
