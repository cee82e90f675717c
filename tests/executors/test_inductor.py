"""Fusion on the CPU."""

import os
import subprocess
import sys
import warnings

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import codecache, compile_fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import thunder_amp
from tests.backends import GraphBackend, partitioned
from tests.helpers import ROUNDED, assert_like_eager, casts, count_warnings, gradients, regions, unfused
from thunder_amp._fusion import register
from thunder_amp._torch import inductor
from thunder_amp.executors.inductor import Inductor


@pytest.fixture(autouse=True)
def no_silent_fall_back():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unfused.*")
        yield


def chain(x, w):
    y = F.linear(x, w)
    return ((y * y + y) * y + x).bfloat16().float() * 3


def test_casts_are_fused_forward_and_backward_with_eagers_roundings():
    made = []

    def scenario(jit):
        x, w = torch.randn(16, 16), torch.randn(16, 16, requires_grad=True)
        made.append(jit(chain))
        with torch.autocast("cpu"):
            y = made[-1](x, w)
        return y, gradients(y, w)

    assert_like_eager(scenario, thunder_amp.jit, tolerance=0)
    for trace in (thunder.last_traces(made[-1])[-1], thunder.last_backward_traces(made[-1])[-1]):
        assert any(casts(region.subsymbols) and len(region.subsymbols) > 2 for region in regions(trace))
        assert {region.sym.executor.name for region in regions(trace)} == {"inductor"}


@pytest.mark.parametrize(
    "dtype, fill",
    [
        (torch.float16, lambda x: x.masked_fill(x > 0, -1e9)),
        (torch.bfloat16, lambda x: x.masked_fill(x > 0, torch.finfo(torch.float32).min)),
        (torch.float16, lambda x: x.clamp(max=100_000)),
        (torch.float16, lambda x: F.pad(x, (1, 1), value=-1e9)),
        (torch.float16, lambda x: x + torch.full_like(x, 1e9)),
    ],
    ids=["masked_fill", "float32's lowest", "clamp", "pad", "full_like"],
)
def test_a_value_that_overflows_the_dtype_raises_eagers_error(dtype, fill):
    def attend(x):
        with torch.autocast("cpu", dtype):
            return fill(x @ x / 2).softmax(-1)

    for fn in (attend, thunder_amp.jit(attend)):
        with pytest.raises(RuntimeError, match="without overflow"):
            fn(torch.randn(8, 8))


def test_a_large_size_and_an_infinite_value_are_no_overflow():
    fn = partitioned(lambda x: F.pad(x.masked_fill(x > 0, -torch.inf), (0, 70_000)) * 1e9)
    fn(torch.randn(8).half())
    assert [len(region.subsymbols) for region in regions(thunder.last_traces(fn)[-1])] == [4]


def test_the_torch_executor_fuses_nothing():
    fn = unfused(chain)
    fn(torch.randn(4, 4), torch.randn(4, 4))
    assert not regions(thunder.last_traces(fn)[-1])


def test_a_backend_with_capitals_in_its_name_can_be_chosen():
    class Named(GraphBackend):
        name = "MyGraphs"

    register(Named(), by_default=False)
    fn = thunder_amp.jit(chain, executors=["MyGraphs"])
    fn(torch.randn(4, 4), torch.randn(4, 4))
    assert {region.sym.executor.name for region in regions(thunder.last_traces(fn)[-1])} == {"MyGraphs"}


def test_results_have_eagers_strides():
    def scenario(jit):
        fn, x = jit(lambda x: (x * 2).sin().half()), torch.randn(2, 3, 4, 5)
        results = [fn(x.contiguous(memory_format=torch.channels_last)), fn(x)]
        return results, [y.stride() for y in results]

    assert_like_eager(scenario, lambda fn: thunder_amp.jit(fn, cache="constant values"), ROUNDED)


def test_layers_share_their_kernels(monkeypatch):
    compiled, stock = [], Inductor.compile
    monkeypatch.setattr(Inductor, "compile", lambda *args: compiled.append(1) or stock(*args))
    fn = thunder_amp.jit(nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(7, 7), nn.Tanh(), nn.SiLU()))))
    with torch.no_grad():
        fn(torch.randn(3, 7))
    assert (len(regions(thunder.last_traces(fn)[-1])), len(compiled)) == (6, 1)


def test_the_backward_recomputes_what_is_cheap():
    def saved_bytes(jit):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        x = torch.linspace(-2, 2, 64, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = jit(lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))))(x)
        return sum(tensor.nbytes for tensor in storages.values()), gradients(y, x)[0]

    (ours, got), (eagers, want) = saved_bytes(thunder_amp.jit), saved_bytes(lambda fn: fn)
    assert ours == 64 * 4 < eagers
    torch.testing.assert_close(got, want)


def test_a_region_that_does_not_compile_runs_unfused_with_one_warning(monkeypatch):
    def fail(*args):
        raise RuntimeError("no such luck")

    monkeypatch.setattr(Inductor, "compile", fail)
    fn, x = thunder_amp.jit(lambda x: x.cos().sinh().cosh()), torch.randn(11)
    with pytest.warns(UserWarning, match=r"Inductor0 \(cos, sinh, cosh.*no such luck") as caught:
        assert all(torch.equal(fn(x), x.cos().sinh().cosh()) for _ in range(2))
    assert count_warnings(caught, "unfused") == 1


WITHOUT_COMPILER = """
import thunder, thunder_amp, torch
for size in (2, 3):
    fn, x = thunder_amp.jit(lambda x: (x @ x).sin() + x), torch.randn(size, size)
    with torch.autocast("cpu"):
        assert torch.equal(fn(x), (x @ x).sin() + x)
    assert not any(line.sym.is_fusion for line in thunder.last_traces(fn)[-1].bound_symbols)
"""


@pytest.mark.slow
def test_without_a_compiler_it_says_so_once():
    environment = {**os.environ, "CXX": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", WITHOUT_COMPILER], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("needs a C++ compiler") == 1


def test_inductors_cache_keeps_code_for_other_vector_widths_apart(monkeypatch):
    """Code for AVX-512 also compiles for AVX2, where it gives garbage."""

    def key(graph, inputs):
        return codecache.compiled_fx_graph_hash(graph, inputs, {}, [])[0]

    monkeypatch.setattr(compile_fx, "compile_fx_inner", key)
    graph, x, keys = make_fx(lambda x: x.sin())(torch.ones(2)), FakeTensorMode().from_tensor(torch.ones(2)), []
    for capability in ("AVX512", "AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", capability.__str__)
        keys.append(inductor.compile_graph(graph, [x], [x]))
    assert keys[0] == keys[2] != keys[1]
