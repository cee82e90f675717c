"""The passes from a capture to traces that can run, in order."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from thunder.core.trace import TraceCtx

from thunder_amp._capture import Capture
from thunder_amp._fusion import Backend, Selector, after_compiling, flatten_rows, fuse, kernel_order, merge_views
from thunder_amp._ir import SIZE_FUNCTIONS, Op, Storages, Trace
from thunder_amp._jit.options import Options
from thunder_amp._transforms import (
    AutocastTransform,
    Context,
    Pair,
    PairPass,
    TracePass,
    adopt,
    batch_casts,
    cache_weight_casts,
    delete_after_last_use,
    emit_backward_casts,
    fold_batched_products,
    fold_views_into_products,
    fuse_losses,
    is_cached,
    on_each,
    recompute_cheap_values,
    restore_grad_mode,
    separate_gradients,
    share_masks,
    simplify,
    transpose_in_cache,
    uses_of,
)

# CPython maps a new chunk of its frame stack whenever a call crosses the end of the last, and unmaps it on return.
# A frame this large gets a chunk of its own with room to spare, so that none of a long trace's calls pays for that.
_MANY_LINES, _OWN_CHUNK = 200, 1 << 13


class Steps(list[Any]):
    """A trace after each pass that changed it. This is what `last_traces` returns."""

    def add(self, trace: TraceCtx) -> None:
        if trace is not self[-1]:
            self.append(trace)

    @property
    def targets(self) -> list[Any]:
        """What the lines call, as of the last pass of ours."""
        return [op.target for op in next(trace for trace in reversed(self) if isinstance(trace, Trace)).ops]

    def to_function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self[-1].python_callable(include_decorators=False)
        function.__globals__.update(SIZE_FUNCTIONS)
        if not isinstance(self[-1], Trace):  # another transform's: its imports have replaced our `prims` and `dtypes`
            function.__globals__.update(self[-1].python_ctx())
        for name, value in function.__globals__.items():
            # The interpreter enters a bound method directly, and an instance's `__call__` only by way of C.
            if isinstance(inspect.getattr_static(type(value), "__call__", None), FunctionType):
                function.__globals__[name] = value.__call__
        if len(self[-1].bound_symbols) > _MANY_LINES:
            function.__code__ = function.__code__.replace(co_stacksize=function.__code__.co_stacksize + _OWN_CHUNK)
        return function


def lowering(backends: Sequence[Backend]) -> list[PairPass]:
    """From torch calls to the ATen ops that will run. These passes see the forward and the backward together."""
    return [
        emit_backward_casts,
        on_each(simplify),
        separate_gradients,
        share_masks,
        restore_grad_mode,
        on_each(fold_batched_products),
        fuse_losses,
        *(step for backend in backends for step in backend.passes.before_cache),
        cache_weight_casts,
        recompute_cheap_values,
        *(step for backend in backends for step in backend.passes.after_cache),
        flatten_rows,
        transpose_in_cache,
    ]


def finishing(backends: Sequence[Backend]) -> list[TracePass]:
    """From ATen ops to kernels. These passes see one trace: a forward, a piece of a backward, or a loop's body."""
    return [
        fold_views_into_products,
        fuse,
        batch_casts,
        *(step for backend in backends for step in backend.passes.after_fusion),
        merge_views,
        delete_after_last_use,
    ]


def _choose_kernels(steps: Steps, context: Context, backends: Sequence[Backend]) -> None:
    for step in finishing(backends):
        steps.add(step(steps[-1], context))


def _compile_body(backends: Sequence[Backend], background: bool, body: Trace, context: Context) -> Callable[..., Any]:
    steps = Steps([body])
    _choose_kernels(steps, context, backends)
    return after_compiling(steps.targets, background, steps.to_function())


class Pipeline:
    def __init__(self, capture: Capture, options: Options, prologue: TraceCtx, epilogue: TraceCtx) -> None:
        self._options = options
        backends = self._backends = options.backends if capture.plain_inputs else ()
        self._context = Context(
            weights=capture.weights,
            lifetime=options.weight_cache,
            select=Selector(backends),
            is_slow=lambda op: any(backend.passes.is_slow(op) for backend in backends),
            compile=functools.partial(_compile_body, backends, options.background),
            untouched=capture.untouched,
        )
        self.forward = Steps([capture.forward])
        self.backward = Steps([] if capture.backward is None else [capture.backward])
        self._apply_transforms(prologue, epilogue)
        pair = Pair(self.forward[-1], self.backward[-1] if self.backward else None)
        for step in lowering(backends):
            pair = step(pair, self._context)
            self.forward.add(pair.forward)
            if pair.backward is not None:
                self.backward.add(pair.backward)
        self.writes_inputs = Storages.INPUTS in Storages(pair.forward).mutated
        self.cache_lookups = [op for op in pair.forward.ops if is_cached(op)]
        self.saved = pair.forward.results[1]
        self._context = replace(self._context, uses=uses_of(pair, capture.weights))
        self.finish(self.forward)

    def _apply_transforms(self, prologue: TraceCtx, epilogue: TraceCtx) -> None:
        forward = self.forward
        for transform in self._options.transforms:
            _, changed, _ = transform.transform_traces_pre_prologue(
                prologue, forward[-1], epilogue, executors_list=self._options.data.executors_list
            )
            is_foreign = changed is not forward[-1] and not isinstance(transform, AutocastTransform)
            forward.add(adopt(transform, forward[-1], changed) if is_foreign else changed)

    def backward_order(self) -> list[Op]:
        return kernel_order(self.backward[-1], self._context.select)

    def finish(self, steps: Steps, takes_inputs: bool = False) -> None:
        _choose_kernels(steps, replace(self._context, takes_inputs=takes_inputs), self._backends)
        for transform in self._options.transforms:
            steps.add(
                transform.transform_trace_post_optimization(steps[-1], executors_list=self._options.data.executors_list)
            )
