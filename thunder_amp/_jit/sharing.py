"""Modules of one class use each other's traces, wherever the guards allow.

The guards check what a trace read of its module, not which module that was. So a model's layers need one trace between
them, also when each is compiled by itself.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from thunder_amp._capture import Capture, SizeHistory
from thunder_amp._jit.entry import Entry
from thunder_amp._jit.fallback import Invocation
from thunder_amp._jit.options import Options
from thunder_amp._paths import ModulePaths

SharingKey = tuple[Any, ...]  # only ever compared


class _Offer(NamedTuple):
    terms: SharingKey
    naming: SharingKey | None
    module: weakref.ref[torch.nn.Module]  # that it was compiled for
    entry: weakref.ref[Entry]
    sizes: SizeHistory


_offers: "weakref.WeakKeyDictionary[type, list[_Offer]]" = weakref.WeakKeyDictionary()  # oldest first


def terms_of(options: Options, is_part: bool) -> SharingKey | None:
    """Equal for compilers that would make the same trace of the same call. None for one that keeps to itself."""
    given = options.given
    # Other transforms, and the interpreter's log, are there to see each compilation.
    if len(options.transforms) > 1 or "debug_options" in given or given.get("cache") == "no caching":
        return None
    kernels = tuple(options.backends), options.background, options.weight_cache, type(options.transforms[0])
    policy = tuple(options.policy.items()) if options.policy else ()
    tracing = policy, options.fullgraph, options.dynamic, given.get("disable_torch_autograd", False)
    return kernels, tracing, is_part


def _module_of(fn: Any) -> torch.nn.Module | None:
    owner = getattr(fn, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else None


def _naming(call: Invocation, options: Options) -> SharingKey | None:
    """What a policy goes by and no guard checks: the paths of each module, and the policies that some have."""
    paths = ModulePaths.reached_by(*call)
    if not (options.policy or paths.policies):
        return None
    policies = tuple((path, *policy.items()) for path, policy in paths.policies.items())
    return tuple(paths.classes.items()), tuple(map(tuple, paths.aliases.values())), policies


def offer(entry: Entry, capture: Capture, call: Invocation, options: Options, terms: SharingKey | None) -> None:
    if terms is None or (module := _module_of(call.fn)) is None:
        return
    own = itertools.chain(module.modules(), module.parameters(), module.buffers())
    if set(map(id, capture.constants.values())).isdisjoint(map(id, own)):  # else it is for this module alone
        alive = [x for x in _offers.get(type(module), ()) if x.entry() is not None]
        new = _Offer(terms, _naming(call, options), weakref.ref(module), weakref.ref(entry), capture.sizes)
        _offers[type(module)] = [*alive, new]


def offered(call: Invocation, options: Options, terms: SharingKey | None) -> Iterator[tuple[Entry, SizeHistory]]:
    """The newest first. To compile the very same module again is to ask for a new trace."""
    if terms is None or (module := _module_of(call.fn)) is None:
        return
    offers = [x for x in _offers.get(type(module), ()) if x.terms == terms and x.module() is not module]
    naming = _naming(call, options) if offers else None
    for x in reversed(offers):
        if (entry := x.entry()) is not None and x.naming == naming:
            yield entry, x.sizes
