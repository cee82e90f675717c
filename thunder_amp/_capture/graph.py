"""Capture of an FX graph. Its Python is already flat, so it runs natively and only its torch calls are recorded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.python.torch_api import TorchApi
from thunder_amp._capture.tensors.checkpoint import checkpoint
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._ir import Site
from thunder_amp._policy import ModuleStack
from thunder_amp._torch.dispatch import HigherOrderOperator
from thunder_amp._torch.dynamo import checkpoint_context_of
from thunder_amp._torch.tracing import tag_activation_checkpoint, wrap_activation_checkpoint

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = torch.__path__[0]


@dataclass(frozen=True)
class FxGraph:
    """An FX graph, and the names for its inputs and modules that only its maker knows."""

    module: torch.fx.GraphModule
    argument_names: list[str]
    modules_of: Callable[[torch.fx.Node], ModuleStack]

    def __call__(self, *args: Any) -> Any:
        return self.module(*args)

    def interpret(self, args: tuple[Any, ...], enter: Callable[[ModuleStack], None]) -> Any:
        """Run it on real tensors, and tell `enter` the modules of each node before it runs."""
        return _Announcing(self, enter).run(*args)


class _Announcing(torch.fx.Interpreter):
    def __init__(self, graph: FxGraph, enter: Callable[[ModuleStack], None]) -> None:
        super().__init__(graph.module)
        self.extra_traceback = False
        self._modules_of, self._enter = graph.modules_of, enter

    def run_node(self, node: torch.fx.Node) -> Any:
        self._enter(self._modules_of(node))
        return super().run_node(node)


def _site(node: torch.fx.Node) -> Site:
    """The innermost line of the user's own code; failing that, of torch's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return Site(filename=frames[-1][0], line=int(frames[-1][1])) if frames else Site()


class Graphs:
    """The lookaside for an FxGraph."""

    def __init__(self, machine: Machine, torch_api: TorchApi, recorder: Recorder) -> None:
        self.machine, self.torch_api, self.recorder = machine, torch_api, recorder

    def find(self, fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        return _Interpreter(fn.module, fn, self).run if type(fn) is FxGraph else None


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, graph: FxGraph, host: Graphs) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._root, self._host = graph, host

    def run_node(self, node: torch.fx.Node) -> Any:
        self._host.machine.native_site = _site(node)
        self._host.machine.modules = list(self._root.modules_of(node))
        return super().run_node(node)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is tag_activation_checkpoint or target is wrap_activation_checkpoint:
            return self._checkpoint(*args, **kwargs)
        if isinstance(target, HigherOrderOperator):  # an autograd.Function links to the very tensors it gets
            args = tuple(map(self._host.recorder.fake, args))
        return target(*args, **kwargs)

    def _checkpoint(self, body: torch.fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        """Called as it is, the operator only tags nodes for AOTAutograd, and would not replay the random state."""

        def run(*args: Any) -> Any:
            return _Interpreter(body, self._root, self._host).run(*args)

        if (context_fn := checkpoint_context_of(body)) is not None:
            kwargs["context_fn"] = context_fn
        return checkpoint(self._host.recorder, run, *args, **kwargs)
