"""A model under `fully_shard` as one process would hold it: whole weights, and FSDP's casts without its collectives."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Gathered:
    """Every rank must make this at the same time. After that, each may run the model as often as it likes."""

    def __init__(self, sharded: Sequence[Any]) -> None:
        self._states = list(dict.fromkeys(module._get_fsdp_state() for module in sharded))
        self._weights = [(x, _whole(x)) for state in self._states for x in _parameters(state)]

    @contextlib.contextmanager
    def in_place(self, *, casts: bool = True) -> Iterator[None]:
        """With `casts`, the blocks' inputs and outputs are cast as their MixedPrecisionPolicy says."""
        with contextlib.ExitStack() as stack:
            for parameter, whole in self._weights:
                stack.callback(parameter._setattr_on_modules, _current(parameter))
                parameter._setattr_on_modules(whole)
            for state in self._states:
                policy = state._mp_policy
                before = functools.partial(
                    _cast_inputs, policy.param_dtype if casts and policy.cast_forward_inputs else None
                )
                after = functools.partial(_cast_output, policy.output_dtype if casts else None)
                for hooks, key, is_before in _hooks(state):
                    stack.callback(hooks.__setitem__, key, hooks[key])
                    hooks[key] = before if is_before else after
            yield


def has_tensor_parallelism(module: Any) -> bool:
    return any(parameter.is_dtensor for parameter in _parameters(module._get_fsdp_state()))


def _parameters(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [parameter for group in groups if group is not None for parameter in group.fsdp_params]


def _current(parameter: Any) -> Any:
    return getattr(parameter._module_info.module, parameter._module_info.param_name)


def _whole(parameter: Any) -> torch.nn.Parameter:
    """Between a forward and its backward, a weight may be gathered already."""
    current = _current(parameter)
    with torch.inference_mode(False), torch.no_grad():
        tensor = _cast(parameter.mp_policy.param_dtype, current.detach().to(parameter.device))
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return torch.nn.Parameter(tensor.clone(), current.requires_grad)


def _hooks(state: Any) -> Iterator[tuple[dict[int, Any], int, bool]]:
    """Where each of its hooks is, and whether it runs before the forward. A group of modules has many in one handle."""
    handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
    keys = {part.id for handle in handles for part in getattr(handle, "handles", [handle])}
    for module in state._modules:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            yield from ((hooks, key, hooks is module._forward_pre_hooks) for key in keys & hooks.keys())


def _cast(dtype: torch.dtype | None, tree: Any) -> Any:
    from torch.distributed.utils import _apply_to_tensors  # not every build of torch has it

    return tree if dtype is None else _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


# Dynamo stays out of these as it does of FSDP's own, so that the graphs of training serve.
@torch.compiler.disable
def _cast_inputs(dtype: torch.dtype | None, module: Any, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


@torch.compiler.disable
def _cast_output(dtype: torch.dtype | None, module: Any, args: Any, output: Any) -> Any:
    return _cast(dtype, output)
