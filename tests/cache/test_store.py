"""The store by itself, without a compiler in front of it."""

import copy
import gc
import io
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.cache.support import WeightCasts, assert_same
from thunder_amp._cache import (
    CachedCasts,
    Layout,
    Request,
    cache_info,
    clear_cache,
    is_out_of_memory,
    release_memory,
    set_cache_limit,
)
from thunder_amp._cache.lock import DeferringLock

BF16 = torch.bfloat16
PACKED = Layout("opaque", lambda copy: copy.to_mkldnn())


def casts(count=1, lifetime="auto", layout=None, dtype=BF16):
    return CachedCasts([Request(f"w{i}", dtype, layout) for i in range(count)], lifetime)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape or (8, 8)))


def warm(cached, *weights):
    """Two calls, so that the next takes the path without a lock."""
    cached(*weights)
    return cached(*weights)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(()),
        lambda: torch.randn(0, 3),
        lambda: torch.randn(4, 6).t(),
        lambda: torch.randn(6, 8)[1:, ::2],
        lambda: torch.randn(5).expand(3, 5),
        lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        lambda: torch.randn(4, 4).half(),
    ],
)
def test_a_copy_is_what_to_gives(make, shared):
    weight = nn.Parameter(make().share_memory_() if shared else make())
    with torch.autocast("cpu"):
        (first,), (kept,) = casts()(weight), warm(casts(), weight)
    expected = weight.detach().to(BF16)
    # Shared memory is compared byte for byte, which needs elements without gaps.
    assert (kept is first) == (not shared or kept.stride() == weight.stride() or not weight.numel())
    assert not kept.requires_grad and kept.stride() == expected.stride()
    assert_same(kept, expected)


@pytest.mark.parametrize(
    "move", [lambda flat: flat[16:].view(4, 4), lambda flat: flat[:16].view(4, 4).t(), lambda flat: flat[:8].view(2, 4)]
)
def test_moving_within_a_storage_is_seen(move):
    flat, cached = torch.randn(32), casts()
    weight = nn.Parameter(flat[:16].view(4, 4))
    warm(cached, weight)
    weight.data = move(flat)
    assert_same(cached(weight)[0], move(flat).to(BF16))


def test_exchanging_two_watched_storages_is_seen():
    a, b, cached = parameter(), parameter(), casts(2)
    before = warm(cached, a, b)
    a.data, b.data = b.data, a.data
    assert_same(cached(a, b), before[::-1])


def test_marking_again_for_one_view_does_not_hide_a_write_from_another():
    flat, cached = torch.randn(2, 4096), casts()
    a, b = (nn.Parameter(row) for row in flat)
    warm(cached, a), warm(cached, b)
    b.data[1] += 1
    cached(a)
    assert_same(cached(b)[0], b.detach().to(BF16))


def test_a_lazy_clone_of_the_users_does_not_hide_a_write():
    weight, cached = parameter(), casts()
    warm(cached, weight)
    snapshot, before = torch._lazy_clone(weight.detach()), weight.detach().clone()
    weight.data.add_(1)
    torch._lazy_clone(weight.detach())
    assert_same(cached(weight)[0], (before + 1).to(BF16))
    assert_same(snapshot, before)


def test_a_watched_weight_can_grow():
    weight, cached = nn.Parameter(torch.randn(4), requires_grad=False), casts()
    warm(cached, weight)
    weight.resize_(1000).fill_(2)
    assert_same(warm(cached, weight)[0], torch.full([1000], 2, dtype=BF16))
    weight.resize_as_(torch.empty(5000)).fill_(3)
    assert_same(cached(weight)[0], torch.full([5000], 3, dtype=BF16))


def test_freeing_a_storage_as_fsdp_does_frees_the_copy():
    weight, cached = parameter(), casts()
    kept = weakref.ref(warm(cached, weight)[0])
    weight.untyped_storage().resize_(0)
    assert kept() is None
    weight.untyped_storage().resize_(256)
    weight.data.fill_(2)
    assert_same(cached(weight)[0], torch.full([8, 8], 2, dtype=BF16))


def swap(a, b):
    saved = a.clone()
    a.copy_(b)
    b.copy_(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[77, 5].add_(1),
        lambda w: w[-1, -1].add_(1),
        lambda w: w.neg_(),
        lambda w: w[2:4].neg_(),
        lambda w: w[:, 2:4].neg_(),
        lambda w: w.mul_(2),
        lambda w: w.copy_(w.t().clone()),
        lambda w: swap(w[0], w[64]),
        lambda w: swap(w[:, 0], w[:, 1]),
        lambda w: swap(w[0, 0], w[0, 1]),
        lambda w: swap(w.view(-1)[0], w.view(-1)[4099]),
    ],
)
def test_the_comparison_of_a_small_unwatchable_weight_sees(change):
    weight, cached = parameter(128, 128).share_memory_(), casts()
    with torch.autocast("cpu"):
        assert warm(cached, weight)[0] is cached(weight)[0]
        change(weight.data)
        assert_same(cached(weight)[0], weight.detach().to(BF16))


def test_a_large_unwatchable_weight_is_cast_rather_than_compared():
    weight, cached = parameter(256, 256).share_memory_(), casts()
    with torch.autocast("cpu"):
        assert warm(cached, weight)[0] is not cached(weight)[0]
    assert cache_info().entries == 0 and "shared" in cache_info().not_kept["w0"]


@pytest.mark.parametrize(
    "mode",
    [nullcontext, torch.no_grad, torch.inference_mode, torch._C._DisableAutocast, torch._C._AutoDispatchBelowAutograd],
)
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_region_copy_lasts_until_the_outermost_exit(mode, cache_enabled):
    weight, cached = parameter(), casts(lifetime="region")
    with torch.autocast("cpu", enabled=False, cache_enabled=cache_enabled):
        with torch.autocast("cpu"), mode():
            kept = weakref.ref(cached(weight)[0])
        assert cached(weight)[0] is kept()
    assert kept() is None
    outside_any_region = weakref.ref(cached(weight)[0])
    assert outside_any_region() is None


def test_a_copy_kept_on_a_sample_is_not_served_under_auto():
    weight = parameter(256, 256).share_memory_()
    warm(casts(lifetime="always"), weight)
    weight.data[0, 1] += 1
    with torch.autocast("cpu"):
        assert_same(casts()(weight)[0], weight.detach().to(BF16))


@pytest.mark.parametrize("evidence", ["version", "optimizer", "sample"])
def test_what_always_sees_in_unwatchable_memory(evidence):
    weight, cached = parameter(256, 256).share_memory_(), casts(lifetime="always")
    assert warm(cached, weight)[0] is cached(weight)[0]
    if evidence == "version":
        weight.detach()[0, 1] += 1
    elif evidence == "optimizer":
        weight.grad = torch.zeros_like(weight)
        weight.grad[0, 1] = 1
        torch.optim.SGD([weight], lr=1, fused=True).step()
    else:
        weight.data[100:108] += 1
    assert_same(cached(weight)[0], weight.detach().to(BF16))


def test_a_weight_is_watched_again_once_its_numpy_view_is_gone():
    weight, cached = parameter(), casts()
    view = weight.detach().numpy()
    assert warm(cached, weight)[0] is not cached(weight)[0]
    assert "NumPy" in cache_info().not_kept["w0"]
    del view
    assert warm(cached, weight)[0] is cached(weight)[0]
    assert not cache_info().not_kept


def test_a_weight_from_torch_load_is_watched():
    file = io.BytesIO()
    torch.save(parameter(), file)
    weight, cached = torch.load(io.BytesIO(file.getvalue())), casts()
    assert cached(weight)[0] is cached(weight)[0]


def test_inference_tensors_are_watched_without_a_version():
    with torch.inference_mode():
        weight, cached = parameter(), casts()
        assert warm(cached, weight)[0] is cached(weight)[0]
        weight.add_(1)
        assert_same(cached(weight)[0], weight.detach().to(BF16))
    assert not cached(weight)[0].is_inference()


@pytest.mark.parametrize("make", [lambda: torch.eye(3).to_sparse(), lambda: torch.empty(3, device="meta")])
def test_unusual_tensors_are_cast_and_reported(make):
    assert warm(casts(), nn.Parameter(make()))[0].dtype == BF16
    assert cache_info().entries == 0 and "ordinary" in cache_info().not_kept["w0"]


def test_a_layout_replaces_the_plain_copy_once_it_is_reused():
    weight, cached = parameter(), casts(layout=PACKED)
    plain = weakref.ref(cached(weight)[0])
    assert not plain().is_mkldnn
    (packed,) = cached(weight)
    assert packed.is_mkldnn and packed is cached(weight)[0] and plain() is None
    assert_same(packed.to_dense(), weight.detach().to(BF16))
    assert (cache_info().bytes, cache_info().misses) == (128, 1)
    weight.data.add_(1)
    assert_same(cached(weight)[0], weight.detach().to(BF16))


def test_a_layout_leaves_a_plain_copy_that_is_in_use():
    weight = parameter()
    (plain,) = casts()(weight)
    assert casts(layout=PACKED)(weight)[0].is_mkldnn
    assert casts()(weight)[0] is plain
    assert (cache_info().bytes, cache_info().misses) == (256, 1)


def test_the_limit_keeps_a_stable_subset():
    weights, cached = [parameter() for _ in range(4)], casts(4)
    warm(cached, *weights)
    set_cache_limit(300)
    assert cache_info().bytes == 256
    with WeightCasts(weights) as seen:
        for _ in range(3):
            assert_same(cached(*weights), [w.detach().clone().to(BF16) for w in weights])
    assert (seen.count, seen.alive, cache_info().bytes) == (6, 0, 256)
    assert set(cache_info().not_kept) == {"w2", "w3"} and "w2, w3: the cache is at its byte limit" in repr(cache_info())


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="negative"):
        set_cache_limit(-1)
    with pytest.raises(TypeError, match="bytes"):
        set_cache_limit("1GB")
    with pytest.raises(ValueError, match="weight_cache"):
        casts(lifetime="forever")


def test_copies_die_with_their_weights_without_the_collector():
    data, cached = torch.randn(4, 8), casts()
    weights = [parameter(), parameter(), data[1:].requires_grad_()]
    kept = [weakref.ref(warm(cached, weight)[0]) for weight in weights]
    assert cache_info().entries == 3
    gc.disable()
    try:
        weights[0].data = torch.zeros(8, 8)
        del weights[1:]
        assert [c() for c in kept] == [None] * 3 and cache_info().bytes == 0
    finally:
        gc.enable()


def test_releasing_memory_says_whether_it_helped():
    weight = parameter()
    kept = weakref.ref(warm(casts(), weight)[0])
    assert release_memory() and kept() is None
    assert not release_memory()


def test_out_of_memory_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value) and is_out_of_memory(torch.OutOfMemoryError())
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_a_deep_copy_of_the_casts_shares_the_store():
    weight, cached = parameter(), casts()
    (kept,) = warm(cached, weight)
    twin = copy.deepcopy(cached)
    assert twin(weight)[0] is kept
    clear_cache()
    assert twin(weight)[0] is not kept


def test_deferred_work_waits_for_the_outermost_holder():
    lock, done = DeferringLock(), []
    with lock:
        with lock:
            lock.defer(lambda: done.append("held"))
        assert not done
    lock.defer(lambda: done.append("free"))
    assert done == ["held", "free"]
