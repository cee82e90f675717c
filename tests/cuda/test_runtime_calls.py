"""Calls that talk to the CUDA runtime happen in each call of a compiled function, or make it run eagerly."""

import pytest
import thunder
import torch

from tests.cuda.support import needs_cuda, randn
from tests.helpers import assert_like_eager, unfused
from thunder_amp import FallbackWarning, _state

pytestmark = needs_cuda


def on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        pass


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.cuda.synchronize(),
        lambda: torch.accelerator.synchronize(),
        lambda: torch.cuda.Event().record(),
        lambda: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
        lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()),
        lambda: torch.cuda.memory_allocated(),
        on_a_side_stream,
    ],
)
def test_what_must_keep_its_place_runs_eagerly(call):
    with pytest.warns(FallbackWarning, match="test_runtime_calls.py"):
        unfused(lambda x: (x.to("cpu", non_blocking=True), call()))(randn(2))


def test_the_device_that_the_function_chooses_is_in_the_trace():
    def fn(x):
        with torch.cuda.device(0):
            return x.cuda(), x.to("cuda"), torch.ones(2, device="cuda")

    compiled = unfused(fn)
    compiled(torch.ones(2))
    devices = [op.kwargs["device"] for op in thunder.last_traces(compiled)[-1].ops if "device" in op.kwargs]
    assert devices == [torch.device("cuda", 0)] * 3


def test_each_current_device_gets_a_trace_of_its_own(monkeypatch):
    compiled, x = unfused(lambda x: x.cuda()), randn(2).cpu()
    compiled(x)
    monkeypatch.setattr(_state, "current_device", lambda: 1)
    compiled(x)
    assert thunder.cache_misses(compiled) == 2


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.cuda.manual_seed_all])
def test_a_seed_is_set_by_each_call_and_can_be_read_back(seed):
    def scenario(jit):
        fn = jit(lambda x: (seed(5), torch.cuda.initial_seed() + x)[1])
        for _ in range(2):
            torch.cuda.manual_seed(1)
            yield fn(randn(2)), torch.cuda.initial_seed()

    assert_like_eager(lambda jit: list(scenario(jit)))
