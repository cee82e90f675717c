"""A module's backward hooks. Torch wires them into the recorded autograd graph; each becomes a call in the trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from thunder_amp._capture.tensors.history import Grads, ModuleHooks
from thunder_amp._capture.tensors.hooks import as_traced
from thunder_amp._capture.tensors.host import Host
from thunder_amp._ir import Handle


def _run_module_hook(hook: Callable[..., Any], module: torch.nn.Module, *grads: Grads) -> list[torch.Tensor]:
    """A hook may replace the first group of gradients: the inputs', or for a pre-hook the outputs'."""
    given = grads[0]
    changed = hook(module, *map(tuple, grads))
    if changed is not None and len(changed) != len(given):
        raise RuntimeError(f"A backward hook returned {len(changed)} gradients, but was given {len(given)}.")
    pairs = zip(given, given if changed is None else changed, strict=True)
    return [torch.zeros_like(old) if new is None else as_traced(new, old) for old, new in pairs if old is not None]


class RecordedHooks:
    """Stands in for torch's BackwardHook."""

    def __init__(self, host: Host, module: torch.nn.Module, hooks: Sequence[Any], pre_hooks: Sequence[Any]) -> None:
        self._host, self._module = host, host.for_backward(module)
        self._hooks, self._pre_hooks = tuple(map(host.for_backward, hooks)), tuple(map(host.for_backward, pre_hooks))
        self._torchs = BackwardHook(None, [*map(self._recorded, self._hooks)], [*map(self._recorded, self._pre_hooks)])

    def _recorded(self, hook: Handle) -> Callable[..., Grads]:
        recorder, handles = self._host.recorder, (hook, self._module)

        def record(_: None, *grads: Grads) -> Grads:
            with recorder.fakes.scratch():
                changed = tuple(None if grad is None else torch.empty_like(grad) for grad in grads[0])
                views = {
                    recorder.define(new).name: recorder.name_of(old).name
                    for new, old in zip(changed, grads[0], strict=True)
                    if new is not None
                }
            outputs = [recorder.name_of(new) for new in changed if new is not None]
            recorder.emit(_run_module_hook, (*handles, *grads), outputs, name="module_hook", keep=True, views=views)
            return changed

        return record

    def _fakes(self, values: Any) -> Any:
        fake = self._host.recorder.fake
        return tuple(map(fake, values)) if type(values) is tuple else fake(values)

    def setup_input_hook(self, args: Any) -> Any:
        return self._noted(self._torchs.setup_input_hook(self._fakes(args)), on_results=False)

    def setup_output_hook(self, result: Any) -> Any:
        return self._noted(self._torchs.setup_output_hook(self._fakes(result)), on_results=True)

    def _noted(self, hooked: Any, on_results: bool) -> Any:
        torchs, values = self._torchs, hooked if isinstance(hooked, tuple) else (hooked,)
        if (torchs.output_tensors_index if on_results else torchs.input_tensors_index) is not None:
            is_tensor = tuple(isinstance(x, torch.Tensor) for x in values)
            node = next(x.grad_fn for x in values if isinstance(x, torch.Tensor) and x.grad_fn is not None)
            late = self._module, self._hooks, self._pre_hooks
            self._host.recorder.history.module_hooks[node] = ModuleHooks(late, torchs.n_inputs, on_results, is_tensor)
        return hooked
