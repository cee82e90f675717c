"""A Lightning callback that compiles parts of a LightningModule. It serves NeMo's models too."""

import difflib
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch

from thunder_amp._jit import checked, compile_in_place, compiler_of, is_compiled_in_place, outermost
from thunder_amp._torch.dynamo import eval_frame
from thunder_amp._torch.modules import children_of
from thunder_amp._trainers import follow_regions, switch_cache

__all__ = ["ThunderAMP"]

_NO_FORWARD = torch.nn.Module.forward


def _callback_classes() -> tuple[type, ...]:
    """Lightning comes under two names, and a Trainer of either accepts only its own Callback."""
    names = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in names if importlib.util.find_spec(name.partition(".")[0]) is not None]
    if not installed:
        raise ImportError("thunder_amp.lightning needs Lightning: pip install lightning")
    return tuple(importlib.import_module(name).Callback for name in installed)


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", _callback_classes(), {})


class ThunderAMP(_Callback):
    """Compiles submodules of the LightningModule in place. The Trainer's `precision` turns mixed precision on.

    `modules` are paths or globs, such as `"encoder"` or `"encoder.layers.*"`; by default, each child that has
    parameters, unless it is a metric or another compiler has it. A container such as a ModuleList stands for its
    members. They use the weight cache unless `cache_enabled` is false, whatever the Trainer's own region says.
    `options` are those of `thunder_amp.jit`.
    """

    def __init__(
        self, modules: str | Sequence[str] | None = None, *, cache_enabled: bool = True, **options: Any
    ) -> None:
        names = [modules] if isinstance(modules, str) else modules
        self.modules = None if names is None else list(names)
        if self.modules is not None and not (self.modules and all(isinstance(name, str) for name in self.modules)):
            raise ValueError(f"modules must hold one or more paths or globs, such as 'encoder', not {modules!r}")
        # Hydra passes its own list type.
        self.options = {name: list(value) if _is_list(value) else value for name, value in options.items()}
        checked(self.options)  # a mistake should not wait until the data is loaded
        if not isinstance(cache_enabled, bool):
            raise TypeError(f"cache_enabled must be a bool, not {cache_enabled!r}")
        self.cache_enabled = cache_enabled

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{self.modules}"

    # As late as can be: `configure_model` may make or shard the modules, and the model's summary counts their ops.
    def _compile(self, trainer: Any, pl_module: torch.nn.Module) -> None:
        for twin in compile_in_place(pl_module, self._paths(pl_module), self.options):
            switch_cache(twin, self.cache_enabled)
        if trainer is not None:
            follow_regions(trainer.precision_plugin)

    on_sanity_check_start = on_train_start = on_test_start = on_predict_start = _compile

    def on_validation_start(self, trainer: Any, pl_module: torch.nn.Module) -> None:
        if trainer.state.fn != "fit":
            self._compile(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: torch.nn.Module) -> None:
        compilers = {path: compiler_of(pl_module.get_submodule(path)) for path in self._paths(pl_module)}
        unused = [path for path, compiler in compilers.items() if compiler is None or not compiler.stats.calls]
        if unused and trainer.fit_loop.epoch_loop.batch_progress.total.completed:
            warnings.warn(
                f"ThunderAMP: {', '.join(unused)} never ran compiled. Only a module's forward is compiled; if the "
                "model calls other methods of it, name the modules that those call.",
                stacklevel=2,
            )

    def _paths(self, root: torch.nn.Module) -> list[str]:
        modules = {path: module for path, module in root.named_modules(remove_duplicate=False) if path}
        if self.modules is None:
            paths = [path for path in _callable_parts(root, "") if _is_chosen_by_default(modules[path])]
            if not paths:
                raise ValueError(f"ThunderAMP: {type(root).__name__} has no submodule with parameters to compile.")
            return paths
        paths = []
        for name in self.modules:
            matches = [path for path in modules if fnmatchcase(path, name)]
            for path in matches:
                paths += [path] if _has_forward(modules[path]) else _callable_parts(modules[path], f"{path}.")
            if not matches:
                near = difflib.get_close_matches(name, modules, n=5)
                hint = f"Near ones: {', '.join(near)}" if near else f"Its children: {', '.join(children_of(root))}"
                raise ValueError(f"ThunderAMP: {name!r} matches no submodule of {type(root).__name__}. {hint}.")
        return outermost(paths)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _has_forward(module: torch.nn.Module) -> bool:
    return "forward" in vars(module) or inspect.getattr_static(module.__class__, "forward") is not _NO_FORWARD


def _is_chosen_by_default(module: torch.nn.Module) -> bool:
    """A metric may hold a network, but its forward is bookkeeping."""
    is_metric = any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)
    is_taken = isinstance(module, (torch.jit.ScriptModule, eval_frame.OptimizedModule)) or is_compiled_in_place(module)
    return bool(list(module.parameters())) and not (is_metric or is_taken)


def _callable_parts(module: torch.nn.Module, prefix: str) -> Iterator[str]:
    for name, child in children_of(module).items():
        if child is not None:
            yield from [prefix + name] if _has_forward(child) else _callable_parts(child, f"{prefix}{name}.")
