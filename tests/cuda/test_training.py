"""Whole models on CUDA: eager's dtypes, values and gradients, in half of eager's kernels."""

import pytest
import thunder
import torch

import thunder_amp
from tests.cuda import launches
from tests.cuda.support import EXECUTORS, MODELS, needs_cuda, needs_nvfuser, randn
from tests.helpers import ROUNDED, assert_like_eager, casts, gradients, regions
from thunder_amp._transforms import batching

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error:.*runs unfused")]


def stale_step(fn, model, x):
    """Forward and backward after every weight has changed."""
    model.zero_grad()
    x.grad = None
    thunder_amp.clear_cache()
    with torch.autocast("cuda", torch.bfloat16):
        y = fn(x)
    y.backward(torch.empty_like(y))


def step_costs(name, executor):
    """Launches and peak memory, for eager and then for thunder_amp."""
    model, x = MODELS[name](256).cuda(), randn(8, 128, 256, requires_grad=True)
    for fn in (model, thunder_amp.jit(model, executors=[executor])):
        launches.count(lambda fn=fn: stale_step(fn, model, x))  # compiles
        model.zero_grad()
        x.grad = None
        thunder_amp.clear_cache()
        torch.cuda.reset_peak_memory_stats()
        yield launches.count(lambda fn=fn: stale_step(fn, model, x)), torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.bfloat16) for name in MODELS), ("mlp", torch.float16)])
def test_values_and_gradients_across_an_update(name, dtype, executor):
    def scenario(jit):
        model, x = MODELS[name](64).cuda(), randn(2, 16, 64, requires_grad=True)
        fn, results = jit(model, executors=[executor]), []
        for _ in range(2):
            with torch.autocast("cuda", dtype):
                y = fn(x)
            results.append((y, gradients(y, x, *model.parameters())))
            for parameter in model.parameters():
                parameter.data.mul_(1.5)
        return results

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_lengths_that_vary(executor):
    def scenario(jit):
        model = MODELS["block"](64).cuda()
        fn, results = jit(model, executors=[executor]), []
        for length in (16, 12, 20):
            x = randn(2, length, 64, requires_grad=True)
            with torch.autocast("cuda", torch.bfloat16):
                y = fn(x)
            results.append((y, gradients(y, x, *model.parameters())))
        assert fn is model or thunder.cache_misses(fn) == 2
        return results

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_multihead_attention_with_masks(executor):
    """nvFuser cannot schedule all of its regions whole."""

    def scenario(jit):
        layer = torch.nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True).cuda()
        inputs = [randn(*shape, requires_grad=True) for shape in ((5, 2, 8), (6, 2, 4), (6, 2, 6))]
        future, padding = torch.ones(5, 6).triu(1).bool().cuda(), (torch.arange(6) > torch.tensor([[5], [3]])).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            results = jit(layer, executors=[executor])(*inputs, attn_mask=future, key_padding_mask=padding)
        return results, gradients(results, *inputs, *layer.parameters())

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", MODELS)
def test_half_of_eagers_kernels_in_no_more_memory(name, executor):
    (eager, eager_peak), (ours, our_peak) = step_costs(name, executor)
    assert ours.others <= eager.others // 2
    assert ours.gemms == eager.gemms > 0
    assert our_peak <= eager_peak


@needs_nvfuser
def test_every_cast_of_a_block_shares_its_launch():
    model, x = MODELS["block"](64).cuda(), randn(2, 16, 64, requires_grad=True)
    fn = thunder_amp.jit(model)
    stale_step(fn, model, x)
    for trace in (thunder.last_traces(fn)[-1], thunder.last_backward_traces(fn)[-1]):
        assert casts(trace.bound_symbols) == []
        assert all(region.sym.name.startswith("nvFusion") for region in regions(trace))
        holders = [region.subsymbols for region in regions(trace) if casts(region.subsymbols)]
        assert holders and all(len(casts(ops)) < len(ops) for ops in holders)


@needs_nvfuser
def test_an_mlp_runs_through_regions_that_hold_casts():
    model, x = MODELS["mlp"](64).cuda(), randn(2, 16, 64, requires_grad=True)
    fn = thunder_amp.jit(model)
    stale_step(fn, model, x)
    for trace in (thunder.last_traces(fn)[-1], thunder.last_backward_traces(fn)[-1]):
        assert any(region.sym.name.startswith("nvFusion") and casts(region.subsymbols) for region in regions(trace))


@needs_nvfuser
def test_an_activation_is_cast_once_for_all_its_matmuls():
    model, x = MODELS["llama"](64).cuda(), randn(2, 16, 64)
    fn = thunder_amp.jit(model)
    stale_step(fn, model, x)
    first_norm = regions(thunder.last_traces(fn)[-1])[0]
    assert len(casts(first_norm.subsymbols)) == 1


@pytest.mark.parametrize(("bucket_weights", "sizes"), [(6, [6]), (4, [4, 2]), (1, [])])
def test_gradients_return_to_float32_in_bounded_buckets(bucket_weights, sizes, monkeypatch):
    monkeypatch.setattr(batching, "BUCKET_BYTES", bucket_weights * 32 * 32 * 2)

    def scenario(jit):
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(6))).cuda()
        fn = jit(model)
        with torch.autocast("cuda", torch.bfloat16):
            grads = gradients(fn(randn(4, 32, dtype=torch.bfloat16)), *model.parameters())
        if fn is not model:
            ops = thunder.last_backward_traces(fn)[-1].bound_symbols
            assert [len(op.subsymbols) for op in ops if op.sym.name.startswith("batched_cast")] == sizes
        return grads

    assert_like_eager(scenario, thunder_amp.jit)
