"""What CUDA regions hold, who compiles them, and what happens when that fails."""

import importlib
import re
import sys
import warnings

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import thunder_amp
from tests.cuda import launches
from tests.cuda.support import EXECUTORS, needs_cuda, needs_nvfuser, needs_triton, randn
from tests.helpers import ROUNDED, assert_like_eager, assert_same, gradients, regions
from thunder_amp._fusion import selection
from thunder_amp.executors import nvfuser

pytestmark = needs_cuda


def rounded_and_doubled(x):
    return x.bfloat16().float() * 2


def region_names(fn):
    return [region.sym.name for region in regions(thunder.last_traces(fn)[-1])]


@pytest.fixture
def nvfuser_sources(monkeypatch):
    """The CUDA source of each fusion that runs, which NVRTC has compiled by then."""
    definition = importlib.import_module("nvfuser_direct").FusionDefinition
    execute, sources = definition.execute, []

    def execute_and_keep(self, inputs, **options):
        results = execute(self, inputs, **options)
        sources.append(self.fec.get_cuda_kernel(inputs))
        return results

    monkeypatch.setattr(definition, "execute", execute_and_keep)
    return sources


@needs_nvfuser
def test_nvfuser_keeps_a_rounding_that_was_asked_for(nvfuser_sources):
    x = randn(64)
    assert_same(thunder_amp.jit(rounded_and_doubled)(x), rounded_and_doubled(x), tolerance=0)
    (source,) = nvfuser_sources
    assert "__float2bfloat" in source and "__bfloat2float" in source


@needs_nvfuser
def test_nvfuser_drops_an_exact_round_trip(nvfuser_sources):
    thunder_amp.jit(lambda x: x.float().bfloat16().float() * 2)(randn(64, dtype=torch.bfloat16))
    (source,) = nvfuser_sources
    assert "__bfloat2float" in source and "__float2bfloat" not in source


@needs_nvfuser
def test_nvfuser_rounds_after_each_low_precision_op():
    def chain(x):
        return (x * 1.01 + 0.3) * 1.01

    x = randn(256, dtype=torch.bfloat16)
    assert not torch.equal(chain(x), chain(x.float()).bfloat16())
    with_floats = ((x.float() * 1.01).bfloat16().float() + 0.3).bfloat16().float() * 1.01
    assert_same(thunder_amp.jit(chain)(x), with_floats.bfloat16(), tolerance=0)


@needs_nvfuser
def test_autocasts_cast_is_in_the_kernel_of_the_norm(nvfuser_sources):
    with torch.autocast("cuda", torch.bfloat16):
        weight = randn(32, 32, dtype=torch.bfloat16)
        thunder_amp.jit(lambda x: F.linear(F.layer_norm(x, (32,)), weight))(randn(8, 32))
    (source,) = nvfuser_sources
    assert source.count("__global__") == 1 and "rsqrt" in source and "__float2bfloat" in source


@needs_triton
def test_triton_keeps_a_rounding_that_was_asked_for():
    fn = thunder_amp.jit(rounded_and_doubled, executors=["inductor"])
    _, (source,) = run_and_get_code(fn, randn(72))
    assert region_names(fn) == ["Inductor0"]
    assert re.search(r"@triton\.jit.*\.to\(tl\.bfloat16\)", source, re.DOTALL)


@needs_triton
@pytest.mark.filterwarnings("error:.*could not compile")
def test_triton_divides_exactly_and_keeps_subnormal_numbers():
    """Only the source shows it: Triton's interpreter is exact either way."""
    fn = thunder_amp.jit(lambda x: (x / x.exp()).ceil(), executors=["inductor"])
    _, (source,) = run_and_get_code(fn, randn(72))
    assert "div_rn(" in source and "'disable_ftz': False" not in source


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.filterwarnings("error:.*could not compile")
def test_arithmetic_does_not_round_a_varying_number_to_the_tensors_dtype(executor):
    def compute(x, n):
        return torch.stack([x / n, x * (1 / n), x - n, x.add(x / n, alpha=-n)])

    fn = thunder_amp.jit(compute, executors=[executor])
    x = torch.full((8,), 60_000.0)
    fn(x.half().cuda(), 2)
    expected = torch.stack([x / 120_000, x / 120_000, x - 120_000, x * 0]).half()
    assert_same(fn(x.half().cuda(), 120_000).cpu(), expected, tolerance=0)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("error:.*could not compile")
def test_a_comparison_rounds_its_number_to_the_tensors_dtype(dtype, executor):
    def compare(x, n):
        return torch.stack([x == 0.1, x >= 0.7, x <= 0.3, x != -1e4, x == -1e9, x == n, x < n, x > 1 / n])

    def scenario(jit):
        fn, x = jit(compare, executors=[executor]), torch.tensor([0.1, 0.7, 0.3, -1e4, -1e9, 2049, 2051, 1 / 2051])
        return [fn(x.to(dtype).cuda(), n) for n in (2, 2049, 2051)]

    assert_like_eager(scenario, thunder_amp.jit, tolerance=0)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("shape", [(), (8,)], ids=str)
@pytest.mark.filterwarnings("error:.*could not compile")
def test_a_tensor_is_rounded_to_the_dtype_of_the_op_that_reads_it(shape, executor):
    """That holds for one without dimensions too. On the CPU it may not, so the stand-in's eager is no guide."""

    def combine(x, y):
        return torch.stack([x * y, y / x, x - y, (x == y).to(x.dtype)])

    x, y = torch.arange(296.0, 312, 2).bfloat16().cuda(), torch.full(shape, 303 if shape else 303.0).cuda()
    assert_same(thunder_amp.jit(combine, executors=[executor])(x, y), combine(x, y.bfloat16()), tolerance=0)


@needs_triton
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("rows", [2, 512])
def test_a_wide_softmax_takes_no_more_kernels_than_with_torch_compile(rows):
    def fn(x):
        return x.float().log_softmax(-1)

    x, ours = randn(rows, 50304, dtype=torch.bfloat16), thunder_amp.jit(fn, executors=["inductor"])
    _, (source,) = run_and_get_code(launches.count, lambda: ours(x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _, (theirs,) = run_and_get_code(launches.count, lambda: torch.compile(fn, dynamic=False)(x))
    for sign in (".run(", "for r0_offset in"):  # launches, and passes over a row
        assert 0 < source.count(sign) <= theirs.count(sign)
    if rows == 2:
        assert_same(ours(x), fn(x), ROUNDED)


@needs_nvfuser
def test_two_devices_under_two_regions():
    def both(on_cpu, cpu_weight, on_cuda, cuda_weight, scale):
        a = F.linear(on_cpu * scale + 1, cpu_weight)
        b = F.linear(on_cuda.tanh() * scale + 1, cuda_weight)
        return a, b, (a.cuda().float() * b).softmax(-1)

    def scenario(jit):
        leaves = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
        leaves += [randn(8, 8, requires_grad=True) for _ in range(2)]
        fn = jit(both)
        with torch.autocast("cpu", torch.bfloat16), torch.autocast("cuda", torch.float16):
            results = fn(*leaves, torch.tensor(0.5))
        assert [y.dtype for y in results] == [torch.bfloat16, torch.float16, torch.float32]
        if fn is not both:
            found = {
                (region.sym.executor.name, *{x.device.type for op in region.subsymbols for x in op.tensors})
                for region in regions(thunder.last_traces(fn)[-1])
            }
            assert found == {("inductor", "cpu"), ("nvfuser", "cuda")}
        return results, gradients(results, *leaves)

    assert_like_eager(scenario, thunder_amp.jit, tolerance=1e-2)


@needs_nvfuser
@pytest.mark.parametrize(("failing", "size"), [("define_tensor", 11), ("execute", 13)])
def test_a_region_that_nvfuser_refuses_runs_unfused_with_one_warning(failing, size, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("no scheduler")

    monkeypatch.setattr(importlib.import_module("nvfuser_direct").FusionDefinition, failing, refuse)
    fn, x = thunder_amp.jit(rounded_and_doubled), randn(size)  # a size of its own, since failures are remembered
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(fn(x), rounded_and_doubled(x), tolerance=0)
    (message,) = [str(warning.message) for warning in caught if "unfused" in str(warning.message)]
    assert "nvFusion0" in message and "no scheduler" in message and "test_executors.py" in message


@needs_triton
@pytest.mark.parametrize("installed", [False, True])
def test_without_a_working_nvfuser_triton_takes_over(installed, monkeypatch, request):
    for cached in (nvfuser._import_failure, selection._warn_once):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    monkeypatch.setitem(sys.modules, "nvfuser_direct", None)  # importing it now raises
    monkeypatch.setattr(nvfuser, "is_installed", lambda: installed)
    fn = thunder_amp.jit(rounded_and_doubled)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fn(randn(64))
    assert region_names(fn) == ["Inductor0"]
    assert "torch 2.10" in thunder_amp.executors.available("cuda")["nvfuser"]
    assert sum("torch 2.10 built for" in str(warning.message) for warning in caught) == installed
