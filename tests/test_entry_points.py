"""The three ways in, and the options of `thunder.jit` that they take."""

import inspect

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder import jit as imported_earlier
from thunder.core import prims
from thunder.core.trace import TraceProvenance, from_trace

import thunder_amp
from tests.helpers import assert_same, autocast_trace, casts, unfused


def affine(x, w, b):
    """Stock Thunder runs addmm in float32 under autocast, which tells the two apart."""
    return torch.addmm(b, x, w)


def operands():
    return torch.randn(2, 3), torch.randn(3, 4, requires_grad=True), torch.randn(4)


def dtype_under_autocast(fn):
    with torch.autocast("cpu"):
        return fn(*operands()).dtype


def is_ours(fn):
    dtype = dtype_under_autocast(fn)
    ours = any("Autocast" in str(trace.get_provenance()) for trace in thunder.last_traces(fn))
    assert dtype is (torch.bfloat16 if ours else torch.float32)
    return ours


@pytest.mark.parametrize("jit", [lambda *args, **kwargs: thunder.jit(*args, **kwargs), imported_earlier])
def test_install_and_uninstall(jit):
    before = jit(affine, executors=["torch"])
    thunder_amp.install()
    thunder_amp.install()
    try:
        during = jit(affine, executors=["torch"])
    finally:
        thunder_amp.uninstall()
    after = jit(affine, executors=["torch"])
    assert [is_ours(fn) for fn in (before, during, after)] == [False, True, False]


def test_the_transform_and_our_jit_change_nothing_else():
    assert is_ours(thunder.jit(affine, executors=["torch"], transforms=[thunder_amp.AutocastTransform()]))
    assert is_ours(unfused(affine))
    assert not is_ours(thunder.jit(affine, executors=["torch"]))


def test_the_autocast_step_has_its_casts_at_the_top_level():
    fn = unfused(lambda x, w, b: torch.einsum("ij,jk->ik", x, w) + F.linear(x, w.T, b))
    dtype_under_autocast(fn)
    assert not casts(thunder.last_traces(fn)[0].bound_symbols)
    step = autocast_trace(fn)
    assert len(casts(step.bound_symbols)) == 5
    assert not any(casts(line.subsymbols) for line in step.bound_symbols)
    assert "# cpu autocast runs linear in bfloat16" in str(step)
    assert step.bound_symbols[-2].output.dtype == thunder.bfloat16


def test_thunders_accessors():
    fn = unfused(affine, debug_options=thunder.DebugOptions(record_interpreter_history=True))
    assert inspect.signature(fn) == inspect.signature(affine) and fn.__doc__ == affine.__doc__
    with pytest.raises(TypeError, match="called yet"):
        thunder.last_traces(fn)
    for _ in range(3):
        dtype_under_autocast(fn)
    assert (thunder.cache_misses(fn), thunder.cache_hits(fn)) == (1, 2)
    assert casts(thunder.last_backward_traces(fn)[-1].bound_symbols)
    assert ".shape != (2, 3)" in str(thunder.last_prologue_traces(fn)[-1])
    assert thunder.last_interpreter_log(fn) and thunder.compile_data(fn).fn is affine


def test_thunders_options():
    uncached = unfused(affine, cache="no caching")
    for _ in range(2):
        dtype_under_autocast(uncached)
    assert thunder.cache_misses(uncached) == 2
    assert not unfused(affine, disable_torch_autograd=True)(*operands()).requires_grad
    assert is_ours(thunder_amp.jit(affine, executors=[thunder.pytorch_executor], nv_enable_linear=True))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weight_cach": "auto"}, "Did you mean 'weight_cache'"),
        ({"weight_cache": True}, "must be one of"),
        ({"executors": ["inducter"]}, "did you mean 'inductor'"),
        ({"executors": "torch"}, "must be a list"),
        ({"max_compilations": 0}, "positive"),
        ({"transforms": [thunder_amp.AutocastTransform]}, "instances"),
        ({"transforms": thunder_amp.AutocastTransform()}, "transforms must be a list"),
        ({"cache": False}, "cache must be one of"),
        ({"sharp_edges": True}, "sharp_edges must be one of"),
        ({"debug_options": True}, "debug_options must be a DebugOptions"),
        ({"fullgraph": "no"}, "fullgraph must be a bool"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        thunder_amp.jit(affine, **options)


def test_options_as_people_type_them():
    fn = thunder_amp.jit(affine, executors=(" Torch",), cache="No_Caching", weight_cache="Always", transforms=None)
    assert is_ours(fn) and is_ours(fn) and thunder.cache_misses(fn) == 2


def test_a_decorator_with_options():
    fn = thunder_amp.jit(executors=["torch"], cache="no caching")(affine)
    assert is_ours(fn) and is_ours(fn) and thunder.cache_misses(fn) == 2
    with pytest.raises(TypeError, match="Did you mean 'executors'"):
        thunder_amp.jit(executor=["torch"])


class Spy(thunder.Transform):
    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        self.casts = len(casts(computation.bound_symbols))
        copy = from_trace(computation)
        copy.bound_symbols = [line.from_bsym() for line in computation.bound_symbols]
        copy.set_provenance(TraceProvenance("Spy"))
        return prologue, copy, epilogue

    def transform_trace_post_optimization(self, trace, **kwargs):
        copy = from_trace(trace)
        copy.bound_symbols = [prims.comment.bind("# spied on", output=None), *trace.bound_symbols]
        return copy


def test_other_transforms_see_the_casts_and_may_rewrite_the_final_traces():
    spy, args = Spy(), operands()
    fn = unfused(affine, transforms=[spy])
    with torch.autocast("cpu"):
        got, want = fn(*args), affine(*args)
    assert_same(*([y, torch.autograd.grad(y.sum(), args[1])] for y in (got, want)))
    assert spy.casts == 3 and "spied on" in str(thunder.last_backward_traces(fn)[-1])


def test_a_rewrite_that_the_backward_would_miss_is_refused():
    class DropsALine(thunder.Transform):
        def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
            copy = from_trace(computation)
            copy.bound_symbols = computation.bound_symbols[1:]
            return prologue, copy, epilogue

    with pytest.raises(thunder_amp.UnsupportedError, match="DropsALine"):
        unfused(affine, transforms=[DropsALine()])(*operands())
