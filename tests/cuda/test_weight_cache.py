"""The weight cache on CUDA: batched casts, writes that leave the mark, streams and graph capture."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import thunder_amp
from tests.cache.support import assert_same
from tests.cuda import standin
from tests.cuda.standin import values
from thunder_amp._cache import CachedCasts, Request, cache_info, casting, clear_cache, watch
from thunder_amp._torch.dispatch import has_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU or the stand-in runtime")
needs_standin = pytest.mark.skipif(not standin.is_active(), reason="counts the stand-in's launches")

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def empty_cache():
    clear_cache()


def warm(*shapes, lifetime="auto"):
    weights = [nn.Parameter(torch.randn(shape).cuda()) for shape in shapes]
    cached = CachedCasts([Request(f"w{i}", BF16) for i in range(len(weights))], lifetime)
    cached(*weights), cached(*weights)
    return cached, weights


def launches(action):
    with values.computed(False):
        before = standin.launches("aten")
        action()
        return standin.launches("aten") - before


def test_copies_are_aligned_and_laid_out_as_by_to():
    cached, weights = warm((3,), (5, 7), (5, 7), (6, 8), ())
    weights[2].data, weights[3].data = weights[2].data.t(), weights[3].data[:, ::2]
    for copy, weight in zip(cached(*weights), weights, strict=True):
        expected = weight.detach().to(BF16)
        assert copy.stride() == expected.stride() and copy.data_ptr() % 256 == 0
        assert copy.untyped_storage().nbytes() == copy.nbytes
        assert_same(copy.cpu(), expected.cpu())


@needs_standin
def test_stale_weights_take_one_launch_for_each_bucket(monkeypatch):
    cached, weights = warm(*[(16, 16)] * 12)
    assert launches(lambda: cached(*weights)) == 0
    clear_cache()
    assert launches(lambda: cached(*weights)) == 1
    clear_cache()
    monkeypatch.setattr(casting, "BUCKET_BYTES", 4 * 512)
    assert launches(lambda: cached(*weights)) == 3


def test_fake_tensors_pass_the_intercepted_ops():
    _, (weight,) = warm((8, 8))
    weight.grad, x = torch.ones_like(weight), torch.ones(3).cuda()
    want = weight.detach() - 0.5
    torch.compile(torch.optim.SGD([weight], lr=0.5, foreach=True).step, backend="aot_eager")()
    thunder_amp.jit(lambda x: torch._foreach_add_([x], 1.0), executors=["torch"], fullgraph=True)(x)
    assert_same(weight.detach().cpu(), want.cpu())
    assert x.tolist() == [2, 2, 2]
    with FakeTensorMode():
        assert torch._lazy_clone(torch.ones(3, device="cuda")).resize_(5).shape == (5,)


def fused_sgd(weight):
    options = {"weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
    torch._fused_sgd_([weight], [torch.ones_like(weight)], [], lr=1.0, is_first_step=False, **options)


MULTI_TENSOR_WRITES = [
    lambda weight: torch._foreach_mul_([weight], 2.0),
    lambda weight: torch._foreach_copy_([weight], [torch.ones_like(weight)]),
    lambda weight: torch._foreach_lerp_([weight], [torch.ones_like(weight)], 0.5),
    fused_sgd,
]


@pytest.mark.parametrize("write", MULTI_TENSOR_WRITES)
def test_multi_tensor_writes_are_seen(write):
    cached, (weight,) = warm((8, 8))
    write(weight.data)
    assert_same(cached(weight)[0].cpu(), weight.detach().cpu().to(BF16))


@needs_standin
@pytest.mark.parametrize("write", MULTI_TENSOR_WRITES)
def test_the_real_multi_tensor_launchers_clear_the_mark(write):
    _, (weight,) = warm((8, 8))
    assert watch.is_marked(weight)
    assert launches(lambda: write(weight.data)) > 0
    assert not watch.is_marked(weight)


def test_a_write_is_seen_past_the_mark_of_somebody_elses_lazy_clone(monkeypatch):
    monkeypatch.setattr(watch, "marked_on_cuda", weakref.WeakSet())
    cached, (weight,) = warm((8, 8))
    torch.optim.SGD([weight]).step()
    assert not watch.marked_on_cuda
    torch._lazy_clone(weight.detach())
    cached(weight), cached(weight)
    with values.computed(False) if standin.is_active() else contextlib.nullcontext():
        torch._foreach_mul_([weight.data], 2.0)
    assert not watch.is_marked(weight)


def test_an_op_is_intercepted_only_while_a_weight_has_a_mark(monkeypatch):
    monkeypatch.setattr(watch, "marked_on_cuda", weakref.WeakSet())
    cached, (weight,) = warm((8, 8))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], lr=0.5, foreach=True)

    def is_intercepted():
        return has_kernel("aten::_foreach_add_.List", "BackendSelect")

    for _ in range(5):  # as with gradient accumulation
        cached(weight), optimizer.step()
        assert is_intercepted()
    for _ in range(5):
        optimizer.step()
    assert not is_intercepted()
    cached(weight), cached(weight)
    with values.computed(False) if standin.is_active() else contextlib.nullcontext():
        torch._foreach_add_([weight.data], [weight.grad])
    assert not watch.is_marked(weight)


def test_record_stream_finds_the_allocators_own_pointer():
    _, (weight,) = warm((8, 8))
    weight.data.record_stream(torch.cuda.Stream())
    assert not watch.is_marked(weight)


def test_another_stream_waits_for_a_copy_once(monkeypatch):
    cached, (weight,) = warm((8, 8))
    (copy,), side, waits = cached(weight), torch.cuda.Stream(), []
    wait_stream = torch.cuda.Stream.wait_stream
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda a, b: (waits.append((a, b)), wait_stream(a, b)))
    for _ in range(2):
        with torch.cuda.stream(side):
            assert cached(weight)[0] is copy
        assert cached(weight)[0] is copy
    assert waits == [(side, torch.cuda.current_stream())]


def test_a_capture_neither_takes_nor_leaves_a_copy(monkeypatch):
    cached, (trained, frozen) = warm((8, 8), (8, 8))
    kept = cached(trained, frozen.requires_grad_(False))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        captured = cached(trained, frozen)
    assert captured[0] is not kept[0] and captured[1] is not kept[1]
    assert cached(trained, frozen)[1] is kept[1]
    assert cache_info().entries == 1 and "CUDA graph" in cache_info().not_kept["w0"]


@pytest.mark.skipif(standin.is_active(), reason="the stand-in cannot replay a graph")
def test_a_replayed_graph_casts_the_current_weight():
    cached, (weight,) = warm((8, 8))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (copy,) = cached(weight)
    weight.data.add_(1)
    graph.replay()
    assert_same(copy, weight.detach().to(BF16))
