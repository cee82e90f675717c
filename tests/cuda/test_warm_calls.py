"""The quick ways of a call that has run before, and the calls that must leave them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.cuda import launches, standin
from tests.cuda.support import EXECUTORS, needs_cuda, needs_triton, randn
from tests.helpers import ROUNDED, assert_like_eager, assert_same, gradients, regions
from thunder_amp._cache import watch
from thunder_amp._torch import inductor
from thunder_amp.executors.inductor import _triton
from thunder_amp.executors.nvfuser import _kernel

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error:.*runs unfused")]


def normed(x, scale):
    return F.layer_norm(x.view(-1, 2, 16).sin(), (16,)) * scale


@pytest.fixture
def usual_calls(monkeypatch):
    """Grows with each call of a kernel that does not take its shortcut."""
    calls = []
    for kind in (_triton.TritonKernel, _kernel.Kernel):
        monkeypatch.setattr(kind, "__call__", lambda *args, call=kind.__call__: calls.append(None) or call(*args))
    return calls


def warm(executor):
    fn, x, scale = thunder_amp.jit(normed, executors=[executor]), randn(6, 32), randn(16)
    fn(x, scale)
    return fn, x, scale


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_warm_kernel_is_launched_directly_on_each_calls_own_memory(executor, usual_calls):
    fn, _, scale = warm(executor)
    inputs = [randn(6, 32), randn(8, 32)[2:], randn(6, 32)]
    assert_same([fn(x, scale) for x in inputs], [normed(x, scale) for x in inputs])
    assert len(usual_calls) == 1


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_real_launcher_is_reached(executor, usual_calls):
    fn, x, scale = thunder_amp.jit(normed, executors=[executor]), randn(10, 32), randn(16)
    launches.count(lambda: fn(x, scale))
    assert launches.count(lambda: fn(x, scale)).others == 1
    assert len(usual_calls) == 1 or not standin.is_active()  # on a GPU it is the profiler that counts


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_misaligned_input(executor, usual_calls):
    fn, x, scale = warm(executor)
    for inputs in [(randn(193)[1:].view(6, 32), scale), (x, randn(18)[2:]), (x, scale)]:
        assert_same(fn(*inputs), normed(*inputs))
    assert len(usual_calls) == (3 if executor == "inductor" else 1)  # nvFuser looks at the addresses itself


@pytest.mark.parametrize("executor", EXECUTORS)
def test_each_size_gets_its_own_shortcut(executor, usual_calls):
    fn, _, scale = warm(executor)
    for rows in (7, 300, 7, 9, 300, 9):
        x = randn(rows, 32)
        assert_same(fn(x, scale), normed(x, scale))
    assert len(usual_calls) == 4


WEIGHTS = {
    "matrix": lambda: randn(2, 16),
    "vector in a flat buffer": lambda: randn(64)[16:32],
    "vector that is marked from the start": lambda: randn(16),
}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("function", [normed, lambda x, scale: (x * scale).sin()], ids=["views", "plain"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_weight_keeps_its_mark(executor, function, kind, usual_calls):
    fn, x, scale = thunder_amp.jit(function, executors=[executor]), randn(6, 2, 16), nn.Parameter(WEIGHTS[kind]())
    with torch.no_grad():
        want = function(x, scale)
        if "from the start" in kind:
            assert watch.mark(scale)
        fn(x, scale)
        assert watch.mark(scale)
        assert_same(fn(x, scale), want)
    assert watch.is_marked(scale) and len(usual_calls) == 1


@needs_triton
def test_a_launch_goes_to_the_current_stream(monkeypatch):
    streams, tuned = [], inductor.tuned_launcher

    def noting(kernel):
        return lambda *args: streams.append(args[-1]) or tuned(kernel)(*args)

    monkeypatch.setattr(inductor, "tuned_launcher", noting)
    (fn, x, scale), side, main = warm("inductor"), torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        y = fn(x, scale)
    main.wait_stream(side)
    assert_same([y, fn(x, scale)], [normed(x, scale)] * 2)
    assert streams == [side.cuda_stream, main.cuda_stream]


@needs_triton
def test_another_current_device_takes_inductors_own_way(monkeypatch, usual_calls):
    device = [0]
    monkeypatch.setattr(_triton, "current_device", lambda: device[0])
    fn, x = thunder_amp.jit(lambda x: x.sin() * 17, executors=["inductor"]), randn(19)
    for current, count in [(0, 1), (0, 1), (1, 2), (0, 2)]:
        device[0] = current
        assert_same(fn(x), x.sin() * 17)
        assert len(usual_calls) == count


@needs_triton
def test_a_new_thread_gets_its_cuda_context_from_inductors_own_way(usual_calls):
    fn, x, scale = warm("inductor")
    with ThreadPoolExecutor(1) as thread:
        for _ in range(2):
            thread.submit(fn, x, scale).result()
            assert len(usual_calls) == 2


@needs_triton
def test_the_profiler_gets_inductors_own_way(usual_calls):
    fn, x, scale = warm("inductor")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        fn(x, scale)
    assert len(usual_calls) == 2


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_graph_holds_a_direct_launch(executor):
    fn, x, scale = thunder_amp.jit(normed, executors=[executor]), randn(10, 32), randn(16)
    graph, results = torch.cuda.CUDAGraph(), []

    def capture():
        fn(x, scale)
        with torch.cuda.graph(graph):
            results.append(fn(x, scale))

    if standin.is_active():  # its graphs have launches, and no values
        launches.count(capture)
        assert launches.count(graph.replay).others >= 1
    else:
        capture()
        x.neg_()
        graph.replay()
        assert_same(results[0], normed(x, scale))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_results_that_the_kernel_does_not_make_stay_apart_from_the_input(executor):
    fn, x = thunder_amp.jit(lambda x: x.clone().clone(), executors=[executor]), randn(24)
    for _ in range(3):
        y = fn(x)
        assert y.data_ptr() != x.data_ptr() and torch.equal(y, x)
    assert regions(thunder.last_traces(fn)[-1])


LAYERS = {
    "rows": lambda layer, x: layer(x[0]),
    "a batch": lambda layer, x: layer(x),
    "four dimensions": lambda layer, x: layer(x[None]),
    "merged heads": lambda layer, x: layer(x.view(3, 2, 4, 8).transpose(1, 2).flatten(2)),
    "gaps": lambda layer, x: layer(x[:, ::2]),
    "a result that is written": lambda layer, x: layer(x).index_fill_(1, torch.tensor([0]).cuda(), 2.0),
}


@pytest.mark.parametrize("use", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("bias", [False, True])
def test_a_linear_layer_is_one_call_with_eagers_launches(bias, use):
    def scenario(jit):
        layer, x = nn.Linear(16, 8, bias).cuda().bfloat16(), randn(3, 4, 16, dtype=torch.bfloat16, requires_grad=True)
        fn = jit(lambda x: use(layer, x))
        y = fn(x)
        grads = gradients(y, x, *layer.parameters())
        with torch.no_grad():
            inferred, gemms = fn(x), launches.count(lambda: fn(x)).gemms
        if jit is thunder_amp.jit:
            lines = [op.sym.name for op in thunder.last_traces(fn)[-1].ops]
            assert "linear" in lines and "t" not in lines
        return y, grads, inferred, gemms

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)
