"""How often weights are cast, and what is kept."""

import copy
import gc
import pickle

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.cache.support import WeightCasts, assert_same, fill_unseen, in_region, unfused


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))


def count_casts(weights, action, repeat=1):
    with WeightCasts(weights) as casts:
        for _ in range(repeat):
            action()
    return casts.count


@pytest.mark.parametrize("compiler", [unfused, thunder_amp.jit], ids=["unfused", "fused"])
def test_inference_casts_no_weight_after_warm_up(compiler):
    model, x = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 100)), torch.randn(32, 1000)
    compiled = compiler(model)
    with torch.no_grad():
        eager = in_region(model, x)
        torch.testing.assert_close(in_region(compiled, x), eager, rtol=0, atol=2**-7)
        warm = in_region(compiled, x)
        # A cast hidden in a fused kernel would escape any count. It would read these NaNs, though.
        for weight in model.parameters():
            fill_unseen(weight, 0xFF)
        assert_same(in_region(compiled, x), warm)
        assert thunder_amp.cache_info().misses == 4
        thunder_amp.clear_cache()
        assert in_region(compiled, x).isnan().all()


@pytest.mark.parametrize("closure", [False, True], ids=["plain step", "step with a closure"])
@pytest.mark.parametrize("compiler", [unfused, thunder_amp.jit], ids=["unfused", "fused"])
def test_accumulation_casts_each_weight_once_a_step(compiler, closure):
    model, x = mlp(), torch.randn(4, 16)
    compiled, optimizer = compiler(model), torch.optim.AdamW(model.parameters(), fused=True)

    def micro_step():
        in_region(compiled, x).sum().backward()

    def step():
        micro_step(), micro_step()
        if closure:
            optimizer.step(closure=micro_step)
        else:
            micro_step()
            optimizer.step()
        optimizer.zero_grad()

    in_region(compiled, x)
    thunder_amp.clear_cache()
    assert [count_casts(model.parameters(), step) for _ in range(3)] == [4, 4, 4]
    assert (thunder_amp.cache_info().misses, thunder_amp.cache_info().hits) == (12, 24)


def test_a_fused_kernel_that_reads_a_flat_buffer_does_not_outdate_it():
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4)), torch.randn(4, 16)
    flat = torch.randn(100)
    nn.utils.vector_to_parameters(flat, model.parameters())
    compiled = thunder_amp.jit(model)
    with torch.no_grad():
        for misses in (2, 4):
            for _ in range(3):
                torch.testing.assert_close(in_region(compiled, x), in_region(model, x))
            assert thunder_amp.cache_info().misses == misses
            flat.neg_()
    assert "Inductor0(" in str(thunder.last_traces(compiled)[-1])


def test_copies_go_with_the_backward_until_accumulation_begins():
    model, x = mlp(), torch.randn(4, 16)
    compiled, optimizer = unfused(model), torch.optim.SGD(model.parameters(), lr=0.1)
    in_region(compiled, x)
    thunder_amp.clear_cache()

    def step(micro_steps):
        with WeightCasts(model.parameters()) as casts:
            for _ in range(micro_steps):
                in_region(compiled, x).sum().backward()
            after_backward = casts.alive
            optimizer.step()
        assert casts.alive == 0
        return casts.count, after_backward

    assert [step(n) for n in (1, 1, 1, 3, 3, 3)] == [(4, 4), (4, 0), (4, 0), (8, 4), (4, 4), (4, 4)]


@pytest.mark.parametrize("one_by_one", [False, True], ids=["whole", "layers that share a trace"])
def test_weights_that_change_at_every_step_are_only_cast_until_they_are_reused(one_by_one):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(4, 16, requires_grad=True).bfloat16()
    compiled = nn.Sequential(*map(unfused, model)) if one_by_one else unfused(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        y = in_region(compiled, x)
        assert_same(y, in_region(model, x))
        marked = sum(map(torch._C._is_cow_tensor, model.parameters()))
        y.sum().backward()
        optimizer.step()
    assert marked == 0
    assert [count_casts(model.parameters(), lambda: in_region(compiled, x)) for _ in range(3)] == [4, 4, 0]


def test_a_frozen_base_keeps_its_copies_through_optimizer_steps():
    model, x = mlp(), torch.randn(4, 16)
    model[0].requires_grad_(False)
    compiled, optimizer = unfused(model), torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        in_region(compiled, x).sum().backward()
        optimizer.step()

    step()
    assert count_casts(model[0].parameters(), step, repeat=3) == 0
    assert count_casts(model[2].parameters(), step, repeat=3) == 6


def test_one_copy_serves_all_uses_calls_and_functions():
    weight, x = nn.Parameter(torch.randn(8, 8)), torch.randn(2, 8, requires_grad=True) * 1
    twice, once = unfused(lambda x, w: F.linear(F.linear(x, w), w)), unfused(lambda x, w: x @ w)
    with WeightCasts([weight]) as casts:
        outputs = [in_region(f, x, weight) for f in (twice, once) * 5]
    assert (casts.count, casts.alive) == (1, 1) and all(y.requires_grad for y in outputs)
    info = thunder_amp.cache_info()
    assert (info.entries, info.bytes, info.not_kept) == (1, 128, {})  # and so not the activation
    in_region(once, x, weight, dtype=torch.float16)
    assert thunder_amp.cache_info().entries == 2


def test_a_batch_that_requires_grad_is_not_kept():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8, requires_grad=True)
    compiled = unfused(layer)
    with torch.no_grad(), WeightCasts([x]) as casts:
        for _ in range(3):
            in_region(compiled, x)
    assert (casts.count, casts.alive, thunder_amp.cache_info().entries) == (3, 0, 2)


def test_a_batch_that_requires_grad_is_not_even_kept_for_the_region():
    compiled = unfused(nn.Linear(8, 8))
    x = torch.randn(2, 8, requires_grad=True)
    with torch.autocast("cpu"):
        compiled(x)
        assert thunder_amp.cache_info().entries == 2


def test_bare_leaves_are_weights_where_there_are_no_parameters():
    x, weight = torch.randn(2, 8), torch.randn(8, 8, requires_grad=True)
    compiled = unfused(lambda x, w: F.linear(x, w))
    assert count_casts([weight], lambda: in_region(compiled, x, weight), repeat=3) == 1


def test_nothing_is_kept_with_the_cache_disabled():
    model, x = mlp(), torch.randn(4, 16)
    compiled = unfused(model)
    with torch.no_grad(), torch.autocast("cpu", cache_enabled=False):
        compiled(x)
        with WeightCasts(model.parameters()) as casts:
            compiled(x), compiled(x)
        assert (casts.count, casts.alive, thunder_amp.cache_info().entries) == (8, 0, 0)


def test_every_use_casts_with_the_cache_disabled():
    x, weight = torch.randn(2, 8), nn.Parameter(torch.randn(8, 8))
    compiled = unfused(lambda x, w: F.linear(F.linear(x, w), w))
    assert count_casts([weight], lambda: in_region(compiled, x, weight, cache_enabled=False), repeat=2) == 4


@pytest.mark.parametrize("outer", [True, False])
def test_an_inner_regions_flag_holds_inside_it(outer):
    def function(x, outside, inside):
        with torch.autocast("cpu", cache_enabled=not outer):
            x = F.linear(x, inside)
        return F.linear(x, outside)

    x, outside, inside = torch.randn(2, 8), nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 8))
    compiled = unfused(function)

    def call():
        in_region(compiled, x, outside, inside, cache_enabled=outer)

    call()
    assert (count_casts([outside], call), count_casts([inside], call)) == ((0, 1) if outer else (1, 0))


@pytest.mark.parametrize(
    ("lifetime", "memory", "lasts"),
    [
        ("auto", "private", True),
        ("auto", "shared", False),
        ("region", "private", False),
        ("region", "shared", False),
        ("always", "private", True),
        ("always", "shared", True),
    ],
)
def test_lifetimes(lifetime, memory, lasts):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    compiled = unfused(layer.share_memory() if memory == "shared" else layer, weight_cache=lifetime)
    with torch.no_grad(), WeightCasts(layer.parameters()) as casts:
        for _ in range(3):
            with torch.autocast("cpu"):
                compiled(x), compiled(x)
    assert (casts.count, casts.alive) == ((2, 2) if lasts else (6, 0))
    assert set(thunder_amp.cache_info().not_kept) == (set() if lasts else {"weight", "bias"})


@pytest.mark.parametrize(("lifetime", "alive"), [("auto", 1), ("region", 0)])
def test_a_region_opened_inside_the_function(lifetime, alive):
    def function(x, weight):
        with torch.autocast("cpu"):
            return F.linear(F.linear(x, weight), weight)

    weight = nn.Parameter(torch.randn(8, 8))
    with torch.no_grad(), WeightCasts([weight]) as casts:
        unfused(function, weight_cache=lifetime)(torch.randn(2, 8), weight)
    assert (casts.count, casts.alive) == (1, alive)


def test_an_unknown_lifetime_is_refused_at_once():
    with pytest.raises(ValueError, match="weight_cache"):
        thunder_amp.jit(mlp(), weight_cache="forever")


def test_the_trace_shows_which_casts_are_cached():
    model, x = mlp(), torch.randn(4, 16)
    compiled = unfused(model)

    def last_trace(cache_enabled):
        in_region(compiled, x, cache_enabled=cache_enabled)
        return str(thunder.last_traces(compiled)[-1])

    assert "weight_cache0(" in last_trace(True)
    assert "weight_cache0(" not in last_trace(False)


def test_no_copy_is_saved_or_duplicated():
    model, x = mlp(), torch.randn(4, 16)
    compiled = unfused(model)
    keys, size = list(compiled.state_dict()), len(pickle.dumps(compiled))
    with torch.no_grad():
        result = in_region(compiled, x)
        assert list(compiled.state_dict()) == keys and len(pickle.dumps(compiled)) == pytest.approx(size, abs=32)
        twin = copy.deepcopy(compiled)
        assert thunder_amp.cache_info().entries == 4
        for weight in twin.parameters():
            weight.zero_()
        assert not in_region(twin, x).any()
        assert_same(in_region(compiled, x), result)


def test_copies_die_with_their_weights_while_the_function_lives():
    weight, compiled = nn.Parameter(torch.randn(8, 8)), unfused(lambda x, w: F.linear(x, w))
    for _ in range(3):
        in_region(compiled, torch.randn(2, 8), weight)
    assert thunder_amp.cache_info().bytes == 128
    del weight
    gc.collect()  # tracing leaves cycles
    assert thunder_amp.cache_info().bytes == 0


class ScarceMemory(WeightCasts):
    """Fails every matrix product while more than so many of the copies are alive."""

    def __init__(self, weights, room):
        super().__init__(weights)
        self.room = room

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default) and self.alive > self.room:
            raise torch.OutOfMemoryError("out of memory")
        return super().__torch_dispatch__(op, types, args, kwargs)


@pytest.mark.parametrize("training", [False, True])
def test_out_of_memory_drops_the_cache_and_tries_again(training):
    first, second, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(2, 8)
    compiled, weights = [unfused(first), unfused(second)], [*first.parameters(), *second.parameters()]
    with torch.set_grad_enabled(training):
        expected = [in_region(f, x).detach() for f in compiled]
        thunder_amp.clear_cache()
        with ScarceMemory(weights, room=2):
            assert_same([in_region(f, x).detach() for f in compiled], expected)
        thunder_amp.clear_cache()
        with ScarceMemory(weights, room=0), pytest.raises(torch.OutOfMemoryError):
            in_region(compiled[0], x)


@pytest.mark.slow
def test_a_pretrained_model_gets_full_hits_with_no_option():
    from transformers import AutoModelForCausalLM

    model, tokens = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.arange(4)[None]
    compiled = unfused(model)
    with torch.no_grad():
        expected = in_region(model, tokens).logits
        in_region(compiled, tokens)
        with WeightCasts(model.parameters()) as casts:
            assert_same(in_region(compiled, tokens).logits, expected)
    info = thunder_amp.cache_info()
    assert casts.count == 0 and info.hits == info.misses == 6 * 8 + 1 and not info.not_kept
