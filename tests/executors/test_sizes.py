"""Kernels for sizes that change."""

import pytest
import thunder
import torch
import torch.nn.functional as F

import thunder_amp
from tests.helpers import assert_like_eager, gradients, regions
from thunder_amp.executors.inductor import Inductor

pytestmark = pytest.mark.filterwarnings("error:.*could not compile")


def subsampled(x):
    y = x[:, ::2].cumsum(1)
    return F.pad(y * ((3 - len(x[0])) // 2), (0, y.shape[1] // 2)).sin() + 1 / len(x[0])


def test_a_kernel_gets_rounded_sizes_ready_made(monkeypatch):
    graphs, stock = [], Inductor.compile
    monkeypatch.setattr(
        Inductor, "compile", lambda self, graph, *rest: graphs.append(graph) or stock(self, graph, *rest)
    )

    def scenario(jit):
        fn = jit(subsampled)
        return [fn(torch.randn(2, length)) for length in (9, 10, 11, 24, 33, 12)]

    assert_like_eager(scenario, thunder_amp.jit)
    assert len(graphs) == 2 and "//" not in graphs[1].code


def test_the_gradient_of_a_mean_over_more_elements_than_float16_can_count():
    def scenario(jit):
        fn = jit(lambda x: (x * x).mean())
        inputs = [torch.ones(length, dtype=torch.float16, requires_grad=True) for length in (100, 200, 70_000)]
        return [gradients(fn(x) * 1024, x) for x in inputs]

    assert_like_eager(scenario, thunder_amp.jit, tolerance=0)


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_number_is_rounded_to_16_bits_only_where_eager_rounds_it(kind):
    def scenario(jit):
        fn = jit(lambda x, n: torch.stack([x * n, n * x, x / n, x + n]))
        x = torch.arange(-256.0, 256).bfloat16()
        fn(x, kind(256))
        return fn(x, kind(303))

    assert_like_eager(scenario, thunder_amp.jit, tolerance=0)


def test_the_shift_of_relative_attention_stays_outside_the_kernels():
    made = []

    def shifted(x):
        heads, length, positions = x.shape
        x = F.pad(x * 2, (1, 0)).view(heads, -1, length)[:, 1:].view(heads, length, positions)
        return (x[..., :length] / 3).softmax(-1)

    def scenario(jit):
        made.append(jit(shifted))
        return [made[-1](torch.randn(2, length, 2 * length - 1)) for length in (5, 6, 9)]

    assert_like_eager(scenario, thunder_amp.jit)
    fused = [op.target for region in regions(thunder.last_traces(made[-1])[-1]) for op in region.subsymbols]
    assert torch.ops.aten._softmax.default in fused and torch.ops.aten.view.default not in fused


def test_a_slice_that_was_whole_when_its_bound_became_a_symbol():
    def scenario(jit):
        fn = jit(lambda x, width: (x * 2)[:, :width].relu_())
        results = [fn(torch.randn(4, 8), width) for width in (3, 8, 5)]
        return results, [y.stride() for y in results]

    assert_like_eager(scenario)
