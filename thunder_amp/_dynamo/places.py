"""Where in the model a graph runs.

After a graph break Dynamo starts afresh in an inner frame, and names everything from that frame's variables. The
modules around it are known only to Python's stack.
"""

import inspect
import re
from dataclasses import dataclass
from types import FrameType

import torch

from thunder_amp._paths import ModulePaths, join_paths
from thunder_amp._policy import ModuleStack
from thunder_amp._torch.dynamo import is_entry, is_wrapper, source_of
from thunder_amp._torch.frames import MODULE_CALL, outward
from thunder_amp._torch.modules import MODULE_MEMBERS

_VARIABLE = re.compile(r"\b[LG]\['(\w+)'\]")
_PUNCTUATION = {"getattr", *MODULE_MEMBERS, "__dict__"}


def _parts(source: str) -> list[str]:
    return [part for part in re.findall(r"\w+", _VARIABLE.sub(r"\1", source)) if part not in _PUNCTUATION]


def roots(module: torch.fx.GraphModule) -> tuple[str, ...]:
    """The variables through which a graph reaches its modules and inputs."""
    nodes = [node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes]
    sources = [path for node in nodes for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return tuple(sorted({_parts(source)[0] for source in (*sources, *map(source_of, nodes)) if source}))


@dataclass(frozen=True)
class Place:
    function: str
    callers: tuple[tuple[str, type], ...]  # the modules being called, outermost first
    variables: tuple[tuple[str, str], ...]  # the paths of those roots that are modules

    def path(self, source: str) -> str:
        root, *rest = _parts(source)
        return join_paths(dict(self.variables).get(root, root), *rest)


def _compiled_call(frame: FrameType) -> list[FrameType]:
    """The stack, from `frame` out to the outermost compiled call."""
    stack = list(outward(frame))
    return stack[: max((index for index, frame in enumerate(stack) if is_entry(frame)), default=0) + 1]


def _compiled_module(frame: FrameType) -> torch.nn.Module | None:
    """What was given to `torch.compile`, if that is a module or a method of one."""
    fn = _compiled_call(frame)[-1].f_locals.get("fn")
    owner = getattr(fn, "__self__", getattr(fn, "__wrapped__", None))  # Dynamo wraps torch's own modules
    return owner if isinstance(owner, torch.nn.Module) else None


def locate(frame: FrameType, roots: tuple[str, ...]) -> Place:
    """The place of the graph that `frame` calls."""
    stack, compiled = _compiled_call(frame), _compiled_module(frame)
    user = next((frame for frame in stack if not is_wrapper(frame)), frame)
    callers = [frame.f_locals["self"] for frame in reversed(stack) if frame.f_code is MODULE_CALL]
    paths: dict[int, str] = {}
    for module in (compiled, *callers):
        if isinstance(module, torch.nn.Module) and id(module) not in paths:
            prefix = "" if module is compiled else _variable_holding(module, stack)
            paths = {id(inner): path for path, inner in module.named_modules(prefix=prefix)} | paths
    values = {root: user.f_locals.get(root, user.f_globals.get(root)) for root in roots}
    return Place(
        user.f_code.co_name,
        tuple((paths[id(module)], type(module)) for module in callers),
        tuple((root, paths[id(value)]) for root, value in values.items() if id(value) in paths),
    )


def _variable_holding(module: torch.nn.Module, stack: list[FrameType]) -> str:
    """The name by which a compiled function knows a module."""
    for frame in reversed(stack):
        if not frame.f_globals.get("__name__", "").startswith("torch."):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if value is module:
                    return name
    return ""


def reachable_modules(frame: FrameType) -> ModulePaths:
    """The modules of the whole compiled call that `frame` is part of, as far as they can be found."""
    entries = [entry.f_locals for entry in outward(frame) if is_entry(entry)]
    if not entries:
        return ModulePaths()
    fn, args, kwargs = (entries[-1][name] for name in ("fn", "args", "kwargs"))
    return ModulePaths.reached_by(inspect.unwrap(fn, stop=inspect.ismethod), args, kwargs)


def modules_of(place: Place, node: torch.fx.Node) -> ModuleStack:
    inlined = [(place.path(source), kind) for source, kind in node.meta.get("nn_module_stack", {}).values()]
    return list(dict.fromkeys((*place.callers, *inlined)))
