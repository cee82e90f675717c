"""The torch calls that the cache wraps still work for code that has nothing to do with it."""

import os
import sys
import threading
import time
import types

import pytest
import torch
from torch import nn
from torch._inductor.compile_worker import subproc_pool
from torch._subclasses import FakeTensorMode

from tests.cache.support import assert_same
from thunder_amp._cache import CachedCasts, Request, cache_info, threads


@pytest.fixture(autouse=True)
def weight():
    weight = nn.Parameter(torch.ones(4))
    CachedCasts([Request("w", torch.bfloat16)], "auto")(weight)
    return weight


def test_fake_and_meta_tensors():
    with FakeTensorMode():
        assert torch._lazy_clone(torch.empty(2)).shape == (2,)
        assert torch.empty(2).resize_(5).shape == (5,)
    meta = torch.empty(2, device="meta")
    assert meta.resize_(5).untyped_storage().resize_(0).nbytes() == 0


def test_a_subclass_sees_the_resize_it_knows():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    torch.empty(2).as_subclass(Logged).resize_(3)
    assert seen == [torch.Tensor.resize_]


@pytest.mark.parametrize(
    "grow",
    [lambda x: x.resize_(9), lambda x: x.resize_as_(torch.empty(9)), lambda x: torch.resize_as_(x, torch.empty(9))],
)
def test_a_cached_weight_can_grow(weight, grow):
    assert grow(weight.requires_grad_(False)).fill_(2).sum() == 18


def test_dynamo_runs_the_wrapped_calls():
    def function(x):
        return torch.ops.aten._lazy_clone(x).sin().resize_as_(x.view(2, 2))

    x = torch.randn(4)
    assert_same(torch.compile(function, backend="eager")(x), function(x))


def test_a_compiled_optimizer_step(weight):
    weight.grad = torch.ones(4)
    torch.compile(torch.optim.SGD([weight], lr=0.5).step, backend="eager")()
    assert_same(CachedCasts([Request("w", torch.bfloat16)], "auto")(weight)[0].float(), torch.full([4], 0.5))


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closures_loss_is_returned(weight, by_name):
    optimizer = torch.optim.SGD([weight])
    assert (optimizer.step(closure=lambda: 7) if by_name else optimizer.step(lambda: 7)) == 7


class Search(torch.optim.Optimizer):
    def step(self, model):
        return model


def test_an_argument_that_is_no_closure_arrives_as_it_is(weight):
    model = nn.Linear(2, 2)
    assert Search([weight], {}).step(model) is model


def test_an_optimizer_of_other_weights_is_left_alone_until_it_gets_a_cached_one(weight):
    class Returning(torch.optim.Optimizer):
        def step(self, closure):
            return closure

    other = nn.Parameter(torch.ones(4))
    optimizers = [Returning([parameter], {}) for parameter in (other, nn.Parameter(torch.ones(4)))]
    assert all(optimizer.step(print) is print for optimizer in optimizers)
    optimizers[1].add_param_group({"params": [weight]})
    assert optimizers[1].step(print) is not print
    CachedCasts([Request("other", torch.bfloat16)], "auto")(other)
    assert optimizers[0].step(print) is not print


def test_an_optimizer_may_hold_the_weights_of_a_module_that_is_still_lazy(weight):
    weight.grad = torch.ones(4)
    torch.optim.SGD([*nn.LazyLinear(2).parameters(), weight], 1.0).step()
    assert not weight.any() and cache_info().entries == 0


def keep_writing(tensor, busy):
    while busy.locked():
        tensor.mul_(1.0)


def keep_counting(tensor, busy):
    while busy.locked():
        sum(range(100))


def keep_waiting(tensor, busy):
    busy.acquire()


def wait_until_inside(thread, function):
    """Until the thread has reached the function's body."""
    first_line = function.__code__.co_firstlineno
    while (
        frame := sys._current_frames()[thread.ident]
    ).f_code is not function.__code__ or frame.f_lineno == first_line:
        time.sleep(0.01)


def in_a_module_with(function, **imported):
    return types.FunctionType(function.__code__, imported)


JOBS = {
    "writes": (keep_writing, True),
    "waits": (keep_waiting, False),
    "has only a submodule": (in_a_module_with(keep_writing, F=nn.functional), True),
    "has only a class": (in_a_module_with(keep_writing, SGD=torch.optim.SGD), True),
    "knows nothing of torch": (in_a_module_with(keep_counting, os=os), False),
}


@pytest.mark.parametrize(("job", "may_write"), JOBS.values(), ids=JOBS)
def test_a_weight_is_not_marked_while_another_thread_may_write_to_it(job, may_write):
    shared, busy = nn.Parameter(torch.ones(4), requires_grad=False), threading.Lock()
    casts = CachedCasts([Request("shared", torch.bfloat16)], "auto")
    other = threading.Thread(target=job, args=(shared, busy))
    with busy:
        other.start()
        wait_until_inside(other, job)
        assert casts(shared)[0].sum() == 4
        assert ("another thread" in cache_info().not_kept.get("shared", "")) == may_write
    other.join()
    casts(shared)
    assert "shared" not in cache_info().not_kept


def test_the_thread_that_waits_for_inductors_compilers_does_not_stop_the_cache():
    """It lives as long as the process, once any Triton kernel has been compiled."""
    weight, (reading, writing) = nn.Parameter(torch.ones(4)), os.pipe()
    with open(reading, "rb") as pipe:
        other = threading.Thread(target=subproc_pool._recv_msg, args=(pipe,))
        with open(writing, "wb"):
            other.start()
            wait_until_inside(other, subproc_pool._recv_msg)
            CachedCasts([Request("w", torch.bfloat16)], "auto")(weight)
            assert not threads.others_may_call_torch()
        other.join()
    assert not cache_info().not_kept
