"""Activation checkpointing: torch's own recomputation runs while the backward is recorded, so it lands there."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from thunder_amp._capture.tensors.history import Sealed
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._ir import Handle, flat, tensors_in
from thunder_amp._torch.autograd import next_node_number
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.overloads import is_random

RandomState = list[torch.Tensor]


def get_random_state(gpus: Sequence[torch.device]) -> RandomState:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


def swap_random_state(gpus: Sequence[torch.device], state: RandomState) -> RandomState:
    replaced = get_random_state(gpus)
    torch.set_rng_state(state[0])
    for gpu, gpu_state in zip(gpus, state[1:], strict=True):
        torch.cuda.set_rng_state(gpu_state, gpu)
    return replaced


class _Joined(torch.autograd.Function):
    """Makes tensors the results of one node, so that a backward from some gives the others zeros."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return grads


def _joined(recorder: Recorder, results: tuple[Any, ...]) -> tuple[Any, ...]:
    places = [index for index, x in enumerate(results) if recorder.fakes.owns(x) and x.requires_grad]
    if len(places) < 2:
        return results
    joined = dict(zip(places, _Joined.apply(*(results[index] for index in places)), strict=True))
    return tuple(joined.get(index, x) for index, x in enumerate(results))


def _check_as_reentrant(
    recorder: Recorder, args: tuple[Any, ...], use_reentrant: bool | None, options: dict[str, Any]
) -> None:
    """The other kind is recorded in its place. A checkpoint of nothing gives this kind's errors and warnings."""
    fakes = tuple(map(recorder.fake, args))
    with recorder.fakes.scratch():
        torch.utils.checkpoint.checkpoint(
            lambda *_: None, *fakes, use_reentrant=use_reentrant, preserve_rng_state=False, **options
        )


def checkpoint(
    recorder: Recorder, fn: Callable[..., Any], /, *args: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """`torch.utils.checkpoint.checkpoint` under a recorder."""
    is_reentrant = use_reentrant is not False
    preserve = kwargs.pop("preserve_rng_state", True)
    if is_reentrant:
        _check_as_reentrant(recorder, args, use_reentrant, kwargs)
    # The reentrant kind runs without grad, so only its results get a history, and only if an argument has one.
    if is_reentrant and not any(x.requires_grad for x in args if isinstance(x, torch.Tensor)):
        with torch.no_grad():
            return fn(*args)
    gpus = list({x.device for x in tensors_in(args) if x.is_cuda})
    has_run = False
    first_state: Handle | None = None  # of the random generators, if the second run must start from it

    def record_state(target: Callable[..., Any], *state: Handle, keep: bool) -> Handle:
        output = Handle(recorder.names.numbered("random_state"))
        recorder.emit(target, (gpus, *state), output, keep=keep)
        return output

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run, first_state
        if not has_run:
            state, start = record_state(get_random_state, keep=False), len(recorder.ops)
            result = fn(*args, **kwargs)
            may_draw = any(op.keep or is_random(op.target) for op in flat(recorder.ops[start:]))
            has_run, first_state = True, state if preserve and may_draw else None
            return result
        if first_state is None:
            return fn(*args, **kwargs)
        current = record_state(swap_random_state, first_state, keep=True)
        try:
            return fn(*args, **kwargs)
        finally:
            record_state(swap_random_state, current, keep=True)

    args = tuple(map(recorder.fake, args))
    first_node = next_node_number()
    # The reentrant kind runs its function again to the end, with all its effects.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False) if is_reentrant else contextlib.nullcontext():
        result = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    if is_reentrant:
        result = _joined(recorder, result) if type(result) is tuple else result
        results = [x for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, torch.Tensor)]
        with no_function_modes():
            edges = {(x.grad_fn, x.output_nr) for x in results if recorder.fakes.owns(x)}
        recorder.history.sealed.append(Sealed(range(first_node, next_node_number()), edges))
    return result
