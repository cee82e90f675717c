"""Runs a compiled forward, and hands its results to the backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._autograd import CompiledBackward
from thunder_amp._cache import is_out_of_memory, release_memory
from thunder_amp._capture import Capture, OutputKind
from thunder_amp._errors import InputsError
from thunder_amp._fusion import after_compiling, compile_together
from thunder_amp._ir import Trace
from thunder_amp._jit.pipeline import Pipeline, Steps
from thunder_amp._jit.untracked import untracked_backward, untracked_forward
from thunder_amp._torch.autograd import set_grad_mode
from thunder_amp._torch.dispatch import no_autocast
from thunder_amp._torch.storage import shares_memory
from thunder_amp._torch.tensors import as_if_viewed_with_grad, is_view


class _BackwardSteps(Steps):
    def to_function(self) -> Callable[..., Any]:
        function = super().to_function()
        return untracked_backward(self[-1], function) if isinstance(self[-1], Trace) else function


def _finish(pipeline: Pipeline, traces: Sequence[Trace]) -> Steps:
    steps = _BackwardSteps(traces)
    pipeline.finish(steps, takes_inputs=True)
    return steps


def _without_history(output: Any, kind: OutputKind) -> Any:
    """A tensor of its own for autograd to mark, as the trace's may be saved too."""
    if kind is OutputKind.NUMBER:
        return output
    # Autograd forbids writes into a view that a Function returns. That is right only if memory is really shared.
    return output.view_as(output) if kind is OutputKind.DIFFERENTIABLE_ALIAS and is_view(output) else output.detach()


class Program:
    def __init__(self, capture: Capture, pipeline: Pipeline, background: bool) -> None:
        self._pipeline = pipeline
        self._forward = after_compiling(pipeline.forward.targets, background, pipeline.forward.to_function())
        if capture.plain_inputs and isinstance(pipeline.forward[-1], Trace):
            self._forward = untracked_forward(pipeline.forward[-1], self._forward)
        self._cloned = capture.cloned_inputs
        # A retry must not repeat a write.
        self._may_retry = bool(pipeline.cache_lookups) and not pipeline.writes_inputs
        self._kinds = capture.output_kinds
        self.has_backward = capture.backward is not None
        if self.has_backward:
            finish = functools.partial(_finish, pipeline)
            forward = next(trace for trace in reversed(pipeline.forward) if isinstance(trace, Trace))
            kernels = functools.partial(compile_together, in_background=background)
            self._backward = CompiledBackward(
                capture,
                forward,
                pipeline.backward[-1],
                pipeline.backward_order(),
                pipeline.cache_lookups,
                finish,
                kernels,
            )

    @property
    def forward_traces(self) -> list[Any]:
        return self._pipeline.forward

    @property
    def backward_traces(self) -> list[Any]:
        return [*self._pipeline.backward, *self._backward.traces()] if self.has_backward else []

    def compute(self, *inputs: Any) -> Any:
        """The forward trace's results. Grad mode must be off."""
        if self._cloned:
            inputs = self._clone(inputs)
        with no_autocast():
            try:
                return self._forward(*inputs)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and release_memory() and self._may_retry):
                    raise
            return self._forward(*inputs)

    def compute_without_grad(self, *inputs: Any) -> Any:
        """For a caller who has grad mode on, and may go on to add something trainable to a result in place."""
        set_grad_mode(False)
        try:
            results = self.compute(*inputs)
        finally:
            set_grad_mode(True)
        for output in results[0]:
            if isinstance(output, torch.Tensor) and is_view(output):
                as_if_viewed_with_grad(output)
        return results

    def compute_with_grad(self, late: list[Any], *inputs: Any) -> list[Any]:
        backward, was_enabled = self._backward, torch.is_grad_enabled()
        try:
            set_grad_mode(False)
            random_state = backward.sources.random_state()
            outputs, saved = self.compute(*inputs)
            if self._pipeline.writes_inputs:  # autograd refuses a view, made without grad, of a leaf that then changed
                saved = [x.detach() if isinstance(x, torch.Tensor) else x for x in saved]
            outputs = list(map(_without_history, outputs, self._kinds))
            set_grad_mode(True)  # the function may have switched it on inside a caller's no_grad
            return backward.attach(inputs, outputs, saved, backward.sources.hold(inputs, random_state), late)
        finally:
            set_grad_mode(was_enabled)

    def _clone(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        result = list(inputs)
        for index in self._cloned:
            x = inputs[index]
            if sum(isinstance(y, torch.Tensor) and shares_memory(x, y) for y in inputs) > 1:
                raise InputsError(
                    "The function writes into a tensor that needs a gradient and shares memory with another of its "
                    "inputs. Pass a clone."
                )
            result[index] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
        return tuple(result)
