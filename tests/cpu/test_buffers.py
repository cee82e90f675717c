"""The buffers that are kept from step to step."""

import copy
import gc
import random
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients
from thunder_amp._buffers import pages, placement, pool

WIDTH = 256


@pytest.fixture(autouse=True)
def empty_cache():
    thunder_amp.clear_cache()
    yield
    thunder_amp.set_cache_limit(None)


def mlp():
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
    )


def forward(model, rows=512, x=None):
    with torch.autocast("cpu"):
        return model(torch.randn(rows, WIDTH) if x is None else x)


def step(model, rows=512):
    forward(model, rows).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-6).step()
    model.zero_grad()


def warm(model):
    for _ in range(4):
        step(model)
    return model


def assert_buffers_are_kept():
    """For a test that would also pass if each tensor got fresh memory."""
    assert thunder_amp.cache_info().buffer_bytes > 0


def test_blocks_never_overlap_and_holes_close_up():
    generator, holes, blocks = random.Random(0), placement.Holes(1000), {}
    for _ in range(3000):
        if blocks and generator.random() < 0.5:
            offset = generator.choice(list(blocks))
            holes.give_back(offset, blocks.pop(offset))
        elif (offset := holes.take(size := generator.randint(1, 200), generator.random() < 0.5)) is not None:
            assert 0 <= offset <= 1000 - size
            assert all(offset + size <= start or start + length <= offset for start, length in blocks.items())
            blocks[offset] = size
    for block in blocks.items():
        holes.give_back(*block)
    assert list(holes) == [(0, 1000)]


def test_gradients_grow_into_the_room_that_activations_leave():
    activations, grads = [(n, 100, False) for n in range(8)], [(8 + n, 100, True) for n in range(8)]
    backward = [event for pair in zip(grads, reversed(activations), strict=True) for event in pair]
    assert placement.stretch_for(activations + backward, 1) == 900


def test_what_is_still_held_is_never_overwritten():
    def scenario(jit):
        model = mlp()
        compiled, held = warm(jit(model)), []
        for _ in range(4):
            first, second = forward(compiled), forward(compiled)  # two forwards before one backward
            loss = (first * second).sum()
            loss.backward(retain_graph=True)
            held.append((first.detach(), second[3], second.detach().untyped_storage(), model[0].weight.grad))
            model.zero_grad()
            forward(compiled).sum().backward()
            model.zero_grad()
            loss.backward()
            held.append(torch.from_numpy(model[2].weight.grad.numpy()))
            model.zero_grad()
        if compiled is not model:
            assert_buffers_are_kept()
        thunder_amp.clear_cache()
        warm(compiled)
        return [(*x[:2], torch.empty(0, dtype=x[0].dtype).set_(x[2]), x[3]) if type(x) is tuple else x for x in held]

    assert_like_eager(scenario, partitioned, 2**-6)


def test_threads_get_memory_of_their_own():
    model = mlp()
    compiled, batches = warm(partitioned(model)), torch.randn(24, 512, WIDTH)

    def run(model, x):
        return torch.autograd.grad(forward(model, x=x).square().sum(), model[0].weight)

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda x: run(compiled, x), batches))
    assert_buffers_are_kept()
    assert_same(results, [run(compiled, x) for x in batches], 0)


def test_a_result_is_an_ordinary_tensor():
    compiled, x = partitioned(mlp()), torch.randn(512, WIDTH)
    with torch.no_grad():
        for _ in range(4):
            expected = forward(compiled, x=x).clone()
        assert_buffers_are_kept()
        doubled = forward(compiled, x=x * 2).clone()
        shared = forward(compiled, x=x).share_memory_()
        other_process = torch.empty(0, dtype=shared.dtype).set_(
            torch.UntypedStorage._new_shared_fd_cpu(*shared.untyped_storage()._share_fd_cpu_())
        )
        del shared
        forward(compiled).view(torch.int16).numpy()
        forward(compiled).resize_(1024, WIDTH).zero_()
        forward(compiled).untyped_storage().resize_(0)
        assert_same(forward(compiled, x=x * 2), doubled, 0)
    assert_same(other_process.view(expected.shape), expected, 0)


def test_a_gradient_has_a_storage_of_its_own():
    model = warm(partitioned(mlp()))
    forward(model).sum().backward()
    assert_buffers_are_kept()
    grad = model[0].weight.grad
    assert grad.untyped_storage().nbytes() == grad.nbytes and grad._base is None
    assert_same(copy.deepcopy(grad), grad, 0)


def test_buffers_are_reported_bounded_and_released():
    model = warm(partitioned(mlp()))
    info = thunder_amp.cache_info()
    assert info.bytes == info.buffer_bytes > 3 * WIDTH * WIDTH * 4
    thunder_amp.set_cache_limit(limit := info.bytes // 2)
    assert thunder_amp.cache_info().bytes <= limit
    warm(model)
    assert 0 < thunder_amp.cache_info().bytes <= limit
    thunder_amp.clear_cache()
    assert thunder_amp.cache_info().bytes == 0


def test_changing_shapes_need_no_more_than_the_largest():
    model = partitioned(mlp())
    for rows in (500, 1024, 1024, 1024, 1024):
        step(model, rows)
    assert_buffers_are_kept()
    largest = thunder_amp.cache_info().bytes
    for rows in random.Random(0).sample(range(300, 1024), 30):
        step(model, rows)
        assert thunder_amp.cache_info().bytes <= 1.1 * largest


def test_collected_results_do_not_grow_the_buffers():
    model, results = partitioned(mlp()), []
    with torch.no_grad():
        sizes = [(results.append(forward(model)), thunder_amp.cache_info().bytes)[1] for _ in range(30)]
    assert_buffers_are_kept()
    assert sizes[-1] == sizes[10]


@pytest.mark.slow
@pytest.mark.parametrize("by_layer", [False, True], ids=["whole", "layer by layer"])
def test_a_warm_step_makes_few_page_faults(by_layer, monkeypatch):
    """Tensors of this size come from the kernel each time, whatever the C library's thresholds have grown to."""
    layers = [nn.Sequential(nn.Linear(64, 8192), nn.Tanh(), nn.Linear(8192, 64)) for _ in range(2)]
    model = nn.Sequential(*map(thunder_amp.jit, layers)) if by_layer else thunder_amp.jit(nn.Sequential(*layers))
    monkeypatch.setattr(pages, "prefer_huge", lambda *_: None)  # fresh huge pages would take few faults too
    x, faults = torch.randn(2200, 64), []
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        forward(model, x=x).sum().backward()
        model.zero_grad()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    pages_of_one_activation = 2200 * 8192 * 2 // resource.getpagesize()
    assert faults[-1] < pages_of_one_activation / 2


def test_buffers_go_with_the_last_function_that_uses_them(monkeypatch):
    monkeypatch.setattr(pool, "_reservations", weakref.WeakSet())  # other tests' functions may be alive
    model = warm(partitioned(mlp()))
    assert thunder_amp.cache_info().buffer_bytes
    del model
    gc.collect()
    assert thunder_amp.cache_info().bytes == 0


def test_a_released_slab_goes_with_its_last_tensor():
    model = warm(partitioned(mlp()))
    forward(model).sum().backward()
    allocation = weakref.ref(pool.POOL._slab.memory.obj.storage)
    thunder_amp.clear_cache()
    assert allocation() is not None
    model.zero_grad()
    assert allocation() is None


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("read_again", [False, True])
def test_a_lone_activation_overwrites_a_product_that_nothing_reads_again(training, read_again):
    made = []

    def scenario(jit):
        first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def block(x):
            hidden = first(x.view(4, -1, WIDTH))
            return second(nn.functional.gelu(hidden)), hidden[0] if read_again else None

        made.append(jit(block))
        with torch.set_grad_enabled(training):
            results = forward(made[-1])
        return results, gradients(results[0], first.weight) if training else None

    assert_like_eager(scenario, partitioned, 2**-7)
    (gelu,) = [op for op in thunder.last_traces(made[-1])[-1].ops if "gelu" in op.sym.name]
    assert (gelu.kwargs["out"] is gelu.args[0]) == (not training and not read_again)  # its backward reads the input
