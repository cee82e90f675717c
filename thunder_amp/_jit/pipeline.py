"""The passes from a capture to traces that can run, in order."""

from collections.abc import Callable
from typing import Any

from thunder.core.trace import TraceCtx

from thunder_amp._capture import Capture
from thunder_amp._cpu.products import arrange_weights, is_slow_product, widen_products
from thunder_amp._fusion.batching import batch_casts
from thunder_amp._fusion.fuse import fuse
from thunder_amp._fusion.selection import Selector
from thunder_amp._ir import SIZE_FUNCTIONS, Storages, Trace
from thunder_amp._jit.options import Options
from thunder_amp._transforms import foreign
from thunder_amp._transforms.autocast import AutocastTransform
from thunder_amp._transforms.memory import delete_after_last_use
from thunder_amp._transforms.recompute import recompute_cheap_values
from thunder_amp._transforms.simplify import simplify
from thunder_amp._transforms.weights import cache_weight_casts, is_cached


class Steps(list[Any]):
    """A trace after each pass that changed it. This is what `last_traces` returns."""

    def add(self, trace: TraceCtx) -> None:
        if trace is not self[-1]:
            self.append(trace)

    def to_function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self[-1].python_callable(include_decorators=False)
        function.__globals__.update(SIZE_FUNCTIONS)
        return function


class Pipeline:
    def __init__(self, capture: Capture, options: Options, prologue: TraceCtx, epilogue: TraceCtx) -> None:
        self._options = options
        forward = self.forward = Steps([capture.forward])
        for transform in options.transforms:
            _, changed, _ = transform.transform_traces_pre_prologue(
                prologue, forward[-1], epilogue, executors_list=options.data.executors_list
            )
            is_foreign = changed is not forward[-1] and not isinstance(transform, AutocastTransform)
            forward.add(foreign.adopt(transform, forward[-1], changed) if is_foreign else changed)
        forward.add(simplify(forward[-1], capture.weights))
        self.writes_inputs = Storages.INPUTS in Storages(forward[-1]).mutated
        forward.add(cache_weight_casts(forward[-1], capture.weights, options.weight_cache))
        self.cache_lookups = [op for op in forward[-1].ops if is_cached(op)]
        self._select = Selector(options.backends if capture.plain_inputs else ())

        self.backward = Steps()
        if capture.backward is not None:
            self.backward += [capture.backward, simplify(capture.backward, capture.weights)]
            widened = self._select.tunes_cpu and any(map(is_slow_product, forward[-1].ops))
            pair = recompute_cheap_values(
                forward[-1], self.backward[-1], lambda op: self._select(op) is not None, freely=widened
            )
            forward.add(pair[0])
            self.backward.add(pair[1])
        elif self._select.tunes_cpu:
            forward.add(arrange_weights(forward[-1]))
        self.saved = forward[-1].results[1]
        self.finish(forward)

    def finish(self, steps: Steps, take_inputs: bool = False) -> None:
        trace: Trace = steps[-1]
        steps.add(fuse(trace, self._select))
        steps.add(batch_casts(steps[-1], self._select))
        if self._select.tunes_cpu:
            steps.add(widen_products(steps[-1]))
        steps.add(delete_after_last_use(steps[-1], take_inputs=take_inputs))
        for transform in self._options.transforms:
            steps.add(
                transform.transform_trace_post_optimization(steps[-1], executors_list=self._options.data.executors_list)
            )
