"""Runs a compiled forward, and joins it and its backward to torch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._cache import is_out_of_memory, release_memory
from thunder_amp._capture import Capture, OutputKind
from thunder_amp._compiling import compiling
from thunder_amp._errors import USE_DYNAMO, UnsupportedError
from thunder_amp._ir import TensorMeta, Value
from thunder_amp._jit.pipeline import Pipeline, Steps
from thunder_amp._torch.autograd import keeps_graph, set_grad_mode
from thunder_amp._torch.dispatch import no_autocast
from thunder_amp._torch.storage import shares_memory
from thunder_amp._transforms.cotangents import without_cotangents


def _layout(meta: TensorMeta) -> Callable[[torch.Tensor], torch.Tensor]:
    """Gives a cotangent the layout that the backward was traced with."""
    strides = [getattr(stride, "example", stride) or 0 for stride in meta.strides]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    if order == sorted(order):
        return torch.Tensor.contiguous
    back = [order.index(dim) for dim in range(len(order))]
    return lambda x: x.permute(order).contiguous().permute(back)


class Program:
    def __init__(self, capture: Capture, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._forward = pipeline.forward.to_function()
        self._cloned = capture.cloned_inputs
        # A retry must not repeat a write.
        self._may_retry = bool(pipeline.cache_lookups) and not pipeline.writes_inputs
        kinds = capture.output_kinds
        self._constant = [index for index, kind in enumerate(kinds) if kind is OutputKind.CONSTANT]
        # Autograd forbids writes into a view that a Function returns. That is right only if memory is really shared.
        self._to_detach = [
            i for i, kind in enumerate(kinds) if kind in (OutputKind.CONSTANT, OutputKind.DIFFERENTIABLE)
        ]
        self._differentiable = [
            i for i, kind in enumerate(kinds) if kind not in (OutputKind.CONSTANT, OutputKind.NUMBER)
        ]
        self._saves_objects = not all(isinstance(x, Value) for x in pipeline.saved)
        positions = {x.name: index for index, x in enumerate(capture.forward.args)}
        self._lookups = [(op.target, [positions[x.name] for x in op.args]) for op in pipeline.cache_lookups]
        self._backwards: dict[tuple[bool, ...], tuple[Steps, Callable[..., Any]]] = {}
        self._last_pattern = (True,) * len(self._differentiable)
        self.has_backward = capture.backward is not None
        if self.has_backward:
            self._cotangents = pipeline.backward[-1].args[len(pipeline.saved) :][: len(self._differentiable)]
            self._layouts = [_layout(x.meta) for x in self._cotangents]

    @property
    def forward_traces(self) -> list[Any]:
        return self._pipeline.forward

    @property
    def backward_traces(self) -> list[Any]:
        """Those of the last backward that ran; before any has, those for gradients of all outputs."""
        return self._backward(self._last_pattern)[0] if self.has_backward else []

    def _backward(self, present: tuple[bool, ...]) -> tuple[Steps, Callable[..., Any]]:
        if present not in self._backwards:
            with compiling("preparing the backward"):
                steps = self._steps_for(present)
                self._backwards.setdefault(present, (steps, steps.to_function()))
        return self._backwards[present]

    def _steps_for(self, present: Sequence[bool]) -> Steps:
        """The backward for a call in which just these differentiable outputs have a gradient."""
        steps = Steps(self._pipeline.backward)
        if not all(present):
            names = [x.name for x in self._cotangents]
            absent = {name for name, flag in zip(names, present, strict=True) if not flag}
            steps.add(without_cotangents(steps[-1], set(names), absent))
        self._pipeline.finish(steps, take_inputs=True)
        return steps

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
        set_grad_mode(False)
        try:
            return self.compute(*inputs)
        finally:
            set_grad_mode(True)

    def compute_with_grad(self, late: list[Any], *inputs: Any) -> Any:
        # The function may have switched grad mode on inside a caller's no_grad.
        with torch.enable_grad():
            return ThunderFunction.apply(self, late, *inputs)

    def _clone(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        result = list(inputs)
        for index in self._cloned:
            x = inputs[index]
            if sum(isinstance(y, torch.Tensor) and shares_memory(x, y) for y in inputs) > 1:
                raise UnsupportedError(
                    f"The function writes into a tensor that needs a gradient and shares memory with another of its "
                    f"inputs. Pass a clone. {USE_DYNAMO}"
                )
            result[index] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
        return tuple(result)

    def forward(self, ctx: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
        outputs, saved = self.compute(*inputs)
        if self._pipeline.writes_inputs:  # autograd refuses a view, made without grad, of a leaf that then changed
            saved = [x.detach() if isinstance(x, torch.Tensor) else x for x in saved]
        outputs = list(outputs)
        for index in self._to_detach:
            outputs[index] = outputs[index].detach()
        ctx.mark_non_differentiable(*(outputs[index] for index in self._constant))
        ctx.set_materialize_grads(False)
        ctx.objects = (
            {i: x for i, x in enumerate(saved) if not isinstance(x, torch.Tensor)} if self._saves_objects else {}
        )
        ctx.save_for_backward(*(None if i in ctx.objects else x for i, x in enumerate(saved)) if ctx.objects else saved)
        ctx.weights = [(lookup, [inputs[position] for position in positions]) for lookup, positions in self._lookups]
        return tuple(outputs)

    def backward(self, ctx: Any, grads: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "A double backward (create_graph=True) cannot pass through a compiled function. Call "
                "torch.autograd.grad inside the function, where it is traced, or run this part without thunder_amp."
            )
        inputs = list(ctx.saved_tensors)
        for index, value in ctx.objects.items():
            inputs[index] = value
        if not keeps_graph():
            ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
            ctx.objects = {}
        for lookup, weights in ctx.weights:
            lookup.before_backward(weights)
        cotangents = [grads[index] for index in self._differentiable]
        self._last_pattern = present = tuple([x is not None for x in cotangents])
        inputs += [None if x is None else lay_out(x) for x, lay_out in zip(cotangents, self._layouts, strict=True)]
        inputs += ctx.late
        with no_autocast():
            results: tuple[torch.Tensor | None, ...] = self._backward(present)[1](inputs)
        return results


class ThunderFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, late: list[Any], *inputs: Any) -> tuple[Any, ...]:
        ctx.program, ctx.late = program, late
        return program.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.program.backward(ctx, grads)
