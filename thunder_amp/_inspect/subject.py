"""A model with its arguments, run forward and backward as often as a report needs, always from the same state."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from thunder_amp._capture import autograd_nodes
from thunder_amp._errors import UnsupportedError
from thunder_amp._inspect import target
from thunder_amp._inspect.eager import Eager
from thunder_amp._inspect.preserve import OutsideTensors, preserved
from thunder_amp._inspect.report import place
from thunder_amp._inspect.watch import LOW
from thunder_amp._jit import is_wrapped, running_eagerly
from thunder_amp._paths import ModulePaths, is_sharded, join_paths, named_arguments
from thunder_amp._policy import Policy, require_matches
from thunder_amp._torch import pytree
from thunder_amp._torch.autograd import next_node_number, number_of, run_engine
from thunder_amp._torch.dispatch import no_autocast
from thunder_amp._torch.fsdp import Gathered, has_tensor_parallelism
from thunder_amp._torch.modules import own_buffers, own_parameters
from thunder_amp._torch.tensors import is_view

Tensor = torch.Tensor
Watcher = Callable[[Eager], contextlib.AbstractContextManager[Any]]


class Run(NamedTuple):
    outputs: dict[str, Any]  # the leaves of the result, by name
    gradients: dict[str, Any]  # a tensor or None for each leaf
    written: dict[str, Any]  # the buffers and inputs that it changed


def flatten(value: Any, name: str, depth: int = 6) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in a result, each with the Python that would reach it."""
    if isinstance(value, dict) and depth:
        members = [(f"{name}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple) and depth:
        members = [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    elif isinstance(value, Tensor | int | float | str | torch.dtype | None):
        yield name, value
        return
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(np.array(value))
        return
    elif depth and not isinstance(value, torch.nn.Module | type | ModuleType | FunctionType):
        members = [(f"{name}.{key}", item) for key, item in _attributes(value).items()]
    else:
        return
    for member, item in members:
        yield from flatten(item, member, depth - 1)


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):  # it has slots
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


@contextlib.contextmanager
def _float32_buffers(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """A batch norm that was given float32 copies of its 16-bit statistics would update the copies."""
    buffers = [x for module in modules for x in module.buffers(recurse=False) if type(x) is Tensor]
    narrow = [(x, x.data) for x in buffers if x.dtype in LOW]
    try:
        for buffer, data in narrow:
            buffer.data = data.float()
        yield
    finally:
        for buffer, data in narrow:
            buffer.data = data


def _gather(modules: Iterable[torch.nn.Module]) -> Gathered:
    """How often a report runs a model depends on its data. So the ranks talk once, here, and not in each run."""
    sharded = list(filter(is_sharded, modules))
    if any(map(has_tensor_parallelism, sharded)):
        raise UnsupportedError("This report cannot run a model under tensor parallelism. Run it on one without.")
    return Gathered(sharded)


def _require_initialized(paths: ModulePaths) -> None:
    """A lazy module's first call cannot be undone."""
    for path, module in paths.modules.items():
        if isinstance(module, LazyModuleMixin) and (module.cls_to_become or module.has_uninitialized_params()):
            raise ValueError(f"The {type(module).__name__} at {place(path)} is still lazy. Call the model once first.")


class Subject:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, only_loss: bool = False) -> None:
        if not callable(model):
            raise TypeError(f"Expected a module or a function, followed by its arguments, not {type(model).__name__}.")
        target.settle(model)
        self.plain, self.options = target.plain(model), target.given_options(model)
        self.is_wrapped = is_wrapped(model)
        self._in_eager = model if self.is_wrapped else self.plain
        self.policy = Policy((self.options or {}).get("policy") or {})
        self.paths = ModulePaths.reached_by(self.plain, args, kwargs)
        if isinstance(self.plain, torch.nn.Module):
            require_matches(self.policy, self.paths.classes)
        _require_initialized(self.paths)
        self._gathered = _gather(self.paths.modules.values())
        self.outside = OutsideTensors()
        self.made_up_gradient = False  # there was no loss to start the backward from
        self.loss_scale = 1.0
        self._only_loss = only_loss
        self._arguments = args, kwargs
        # The backward ends at the arguments, and does not go on into the caller's graph.
        self._stand_ins = {
            id(x): x.detach().clone().requires_grad_()
            for x in pytree.tree_leaves((args, kwargs))
            if isinstance(x, Tensor) and not x.is_leaf
        }
        self._names: dict[int, str] = {}
        for argument, value in {"args": args, **kwargs, **dict(named_arguments(self.plain, args, kwargs))}.items():
            self._names.update({id(self._stand_ins.get(id(x), x)): name for name, x in flatten(value, argument)})
        with self._gathered.in_place():
            self._learn_names()
            self.weights = [x for module in self.paths.modules.values() for x in module.parameters(recurse=False)]

    def _learn_names(self) -> None:
        for path, module in self.paths.modules.items():
            for name, x in (*own_parameters(module).items(), *own_buffers(module).items(), *vars(module).items()):
                if isinstance(x, Tensor):
                    self._names.setdefault(id(x), join_paths(path, name))

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            self._learn_names()
        unnamed = f"a tensor {list(tensor.shape)} from outside (#{len(self._names)})"
        return self._names.setdefault(id(tensor), unnamed)

    def eagerly(self, policy: Policy | None = None, *, float32: bool = False, watcher: Watcher | None = None) -> Run:
        """The model's first run must be this one: it finds the tensors that the others have to restore."""
        eager = Eager(self.paths, self.policy if policy is None else policy, float32)
        watch = watcher(eager) if watcher else contextlib.nullcontext()

        @contextlib.contextmanager
        def observed(in_backward: bool) -> Iterator[None]:
            eager.in_backward = in_backward
            with self.outside, watch, eager:
                yield

        modules = self.paths.modules.values() if float32 else ()
        with running_eagerly(), torch.compiler.set_stance("force_eager"), _float32_buffers(modules):
            with self._gathered.in_place(casts=not float32):
                return self._run(self._in_eager, observed)

    def compiled(self, fn: Callable[..., Any]) -> Run:
        with self._gathered.in_place(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* are now compiled in place")  # only until this run ends
            return self._run(fn, lambda in_backward: contextlib.nullcontext())

    def _run(self, fn: Callable[..., Any], observed: Callable[[bool], contextlib.AbstractContextManager[Any]]) -> Run:
        args, kwargs = self._arguments
        first_node = next_node_number()
        with preserved(self.outside, list(self.paths.modules.values()), (*args, *kwargs.values())):
            with observed(False):
                if self._stand_ins:
                    fresh = {key: x.clone() for key, x in self._stand_ins.items()}
                    args, kwargs = pytree.tree_map(lambda x: fresh.get(id(x), x), (args, kwargs))
                result = fn(*args, **kwargs)
            outputs = dict(flatten(result, "output"))
            gradients = self._backward(outputs, first_node, observed(True))
            written = {self.name_of(x): x.detach().clone() for x, _, _ in self.outside.overwritten.values()}
            outputs = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in outputs.items()}
            return Run(outputs, gradients, written)

    def _roots(self, outputs: dict[str, Any]) -> list[Tensor]:
        roots = [x for x in outputs.values() if isinstance(x, Tensor) and x.grad_fn is not None]
        losses = [x for x in roots if x.numel() == 1][:1]
        self.made_up_gradient = bool(roots) and not losses
        return losses if losses and self._only_loss else roots

    def _cotangent(self, output: Tensor, generator: torch.Generator) -> Tensor:
        if output.numel() == 1:
            return torch.full_like(output, self.loss_scale)
        # Of length one, as a loss's gradient is. All ones would vanish in a softmax or a normalization.
        noise = torch.randn(output.shape, generator=generator, device="cpu", dtype=torch.float32)
        return (noise * self.loss_scale / max(output.numel(), 1) ** 0.5).to(output)

    def _backward(
        self, outputs: dict[str, Any], first_node: int, observed: contextlib.AbstractContextManager[Any]
    ) -> dict[str, Tensor | None]:
        roots = self._roots(outputs)
        leaves = [x for x in self.outside.tensors.values() if x.is_leaf and x.requires_grad and not is_view(x)]
        if not roots or not leaves:
            return {}
        generator = torch.Generator().manual_seed(0)
        cotangents = tuple(self._cotangent(x, generator) for x in roots)
        nodes = autograd_nodes(roots)
        # A recurrent state or a key-value cache may lead into the caller's graph, which must not be freed.
        keep = any(number_of(node) < first_node for node in nodes)
        # Accumulating would run the hooks that step an optimizer. But a reentrant checkpoint knows no other way.
        accumulate = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
        before = [x.grad for x in leaves]
        try:
            for x in leaves:
                x.grad = None
            # The engine is called directly because `autograd.grad` would switch off the mode that applies the policy.
            with torch.autograd.set_multithreading_enabled(False), no_autocast(), observed:
                inputs = () if accumulate else tuple(leaves)
                grads = run_engine(tuple(roots), cotangents, keep, False, inputs, True, accumulate_grad=accumulate)
            found = [x.grad for x in leaves] if accumulate else grads
            return {self.name_of(x): grad for x, grad in zip(leaves, found, strict=True)}
        finally:
            for x, grad in zip(leaves, before, strict=True):
                x.grad = grad
