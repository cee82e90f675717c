"""The views of one tensor share a call, which skips the views in between and, where it may, the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_amp._fusion.body import Body
from thunder_amp._fusion.fusible import FUSIBLE
from thunder_amp._ir import Number, Op, Site, Storages, Trace
from thunder_amp._torch.dispatch import DispatchKey, OpOverload, is_key_excluded
from thunder_amp._torch.plain import are_plain, likeness_test
from thunder_amp._torch.storage import reinterpret, shares_memory
from thunder_amp._transforms import Context

aten = torch.ops.aten

_QUICK_ALONE = (aten.reshape.default, aten.t.default, aten.transpose.int, aten.permute.default)

# What makes a view, and its shape, its strides and how far into the source it begins.
_Recipe = tuple[Callable[..., Tensor], tuple[int, ...], tuple[int, ...], int]


class Views:
    """It runs the ops once, and notes where their results lie. For a source laid out alike they lie there again."""

    def __init__(self, body: Body, tracked: Sequence[bool]) -> None:
        """`tracked` tells which outputs autograd must know as views."""
        self._body, self._tracked = body, tracked
        self._known: tuple[Callable[[Tensor], bool], list[_Recipe]] = (lambda source: False), []

    def __call__(self, source: Tensor) -> Sequence[Tensor]:
        is_alike, recipes = self._known
        if is_alike(source):
            return [make(source, shape, strides, offset) for make, shape, strides, offset in recipes]
        views = self._body.run(source)
        is_ordinary = type(source) in (Tensor, torch.nn.Parameter) and are_plain([source])
        # `reshape` copies a source that lacks the layout that was traced.
        if is_ordinary and all(shares_memory(view, source) for view in views):
            start = source.storage_offset()
            # Where tracking is off, no view has a base. The test of likeness notices when it is on again.
            with_base = reinterpret if is_key_excluded(DispatchKey.ADInplaceOrView) else _tracked_view
            recipes = [
                (with_base if tracked else reinterpret, tuple(x.shape), x.stride(), int(x.storage_offset() - start))
                for x, tracked in zip(views, self._tracked, strict=True)
            ]
            self._known = likeness_test([source]), recipes
        return views


def _tracked_view(source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return source.as_strided(shape, strides, source.storage_offset() + offset)


def _only_moves_indices(op: Op) -> bool:
    """And does so in the same way in each call."""
    if not op.is_view or op.target.overloadpacket not in FUSIBLE:  # type: ignore[union-attr]
        return False
    has_numbers = any(isinstance(x, Number) for x in op.inputs) or any(x.meta.numbers for x in op.tensors)
    return not has_numbers and len({x.meta.dtype for x in op.tensors}) == 1


def _tracked(trace: Trace) -> set[str]:
    """The values that need their base's version counter: those that leave the trace, are written, or go to Python."""
    tracked = set(trace.end.reads)
    for op in reversed(trace.ops):
        is_atens = isinstance(op.target, OpOverload) and op.target.namespace == "aten"
        tracked.update(op.mutates if is_atens or op.sym.is_fusion else op.reads)
        tracked.update(source for view, source in op.views.items() if view in tracked)
    return tracked


def merge_views(trace: Trace, context: Context) -> Trace:
    """Needs a fused trace. Leaves one in which the views of a tensor are made together, where the first of them was."""
    storages = Storages(trace)
    families: list[list[Op]] = []
    growing: dict[str, list[Op]] = {}  # by the names of its source and of its views
    for op in trace.ops:
        if _only_moves_indices(op) and context.select(op) is not None:
            if not (family := growing.setdefault(op.args[0].name, [])):
                families.append(family)
            family.append(op)
            growing.update(dict.fromkeys(op.writes, family))
        elif written := storages.groups(op.mutates):  # it may change a layout, or what a `reshape` would copy
            growing = {name: family for name, family in growing.items() if storages.group(name) not in written}

    families = [family for family in families if len(family) > 1 or family[0].target not in _QUICK_ALONE]
    if not families:
        return trace
    first_of = {op: family[0] for family in families for op in family}
    makers = {name: first for op, first in first_of.items() for name in op.writes}
    needed = {name for op in trace.bound_symbols for name in op.reads if makers.get(name) is not first_of.get(op)}
    tracked = _tracked(trace)
    lines = {family[0]: _line(family, needed, tracked, trace.namer.numbered("views")) for family in families}
    return trace.derive("Merging of views", [lines.get(op, op) for op in trace.ops if first_of.get(op, op) is op])


def _line(family: list[Op], needed: set[str], tracked: set[str], name: str) -> Op:
    source = family[0].args[0]
    outputs: list[Any] = [x for op in family for x in op.outputs if x.name in needed]
    target = Views(Body(family, [source], [], outputs), [x.name in tracked for x in outputs])
    views, site = {x.name: source.name for x in outputs}, Site(module=family[0].site.module)
    return Op.call(target, [source], outputs, name=name, subsymbols=family, views=views, site=site)
