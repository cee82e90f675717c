"""Finds the module in which a compiled model first parts from eager, by comparing at every module's boundary."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunder_amp._errors import UnsupportedError
from thunder_amp._inspect import target
from thunder_amp._inspect.compare import Comparison, compare
from thunder_amp._inspect.subject import Run, Subject, flatten
from thunder_amp._jit import CompiledModule, jit
from thunder_amp._paths import is_sharded

Log = list[tuple[str, Any]]


@contextlib.contextmanager
def _logging(subject: Subject, outputs: Log, gradients: Log) -> Iterator[None]:
    """Hooks are traced with the model, so they log a compiled run as they do an eager one."""

    def watch(path: str, module: torch.nn.Module) -> list[Any]:
        def log_gradient(grad: torch.Tensor) -> None:
            gradients.append((path, grad))

        def before(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            own = []
            for x in args:
                if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
                    x = x.view_as(x)  # so that the hook sees this module's share of the gradient alone
                    x.register_hook(log_gradient)
                own.append(x)
            return tuple(own)

        def after(module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
            # Copies, since the next module may work in place.
            for x in output if isinstance(output, (list, tuple)) else [output]:
                if isinstance(x, torch.Tensor):
                    outputs.append((path, x.detach().clone()))

        return [module.register_forward_pre_hook(before), module.register_forward_hook(after)]

    paths = subject.paths
    inner = {path: module for path, module in paths.modules.items() if path and paths.aliases[path][0] == path}
    with contextlib.ExitStack() as stack:
        for path, module in inner.items():
            for handle in watch(path, module):
                stack.callback(handle.remove)
        yield


def _numbered(log: Log) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for path, value in log:
        counts[path] = counts.get(path, 0) + 1
        entries.update(flatten(value, f"{path}#{counts[path]}"))
    return entries


def _first_wrong(logs: list[Log], kind: str, rounding: float) -> str | None:
    got, eager, exact = map(_numbered, logs)
    # A checkpoint's recomputation need not call every hook again.
    shared = {name: value for name, value in eager.items() if name in got}
    comparisons = compare(kind, {name: got[name] for name in shared}, shared, exact, rounding=rounding)
    return next((c.name.rpartition("#")[0] for c in comparisons if c.problem), None)


def _to_probe(subject: Subject, model: Any) -> Any:
    """A fresh compilation, unless that would lack a wrapper, or the options of the model's compiled parts."""
    parts = target.compiled_parts(model) if subject.options is None else []
    if subject.is_wrapped or any(isinstance(part, CompiledModule) or is_sharded(part) for part in parts):
        return model
    return jit(subject.plain, **(subject.options or {}))


def first_different_module(subject: Subject, model: Any, failures: list[Comparison], rounding: float) -> str:
    """Its path; "" if the difference arises in the top level's own code, or cannot be traced to a module."""
    runs: list[Callable[[], Run]] = [
        lambda: subject.compiled(_to_probe(subject, model)),
        subject.eagerly,
        lambda: subject.eagerly(float32=True),
    ]
    outputs: list[Log] = [[], [], []]
    gradients: list[Log] = [[], [], []]
    if any(subject.paths.modules):
        with contextlib.suppress(UnsupportedError):  # a model that only Dynamo can compile, in pieces
            for run, *logs in zip(runs, outputs, gradients, strict=True):
                with _logging(subject, *logs):
                    run()
    if (path := _first_wrong(outputs, "output", rounding)) is not None:
        return path
    if any(failure.kind == "output" for failure in failures):
        return ""
    # The backward meets the modules last to first, and all before a wrong one get wrong gradients from it.
    suspects = [failure.name.rpartition(".")[0] for failure in failures]
    suspects = [path for path in suspects if path in subject.paths.modules]
    suspects += filter(None, [_first_wrong(gradients, "gradient", rounding)])
    order = {path: index for index, (path, _) in reversed(list(enumerate(outputs[1])))}
    return max(reversed(suspects), key=lambda path: order.get(path, -1), default="")
