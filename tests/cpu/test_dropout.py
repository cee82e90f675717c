"""Dropout's masks."""

import pytest
import thunder
import torch
import torch.nn.functional as F

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, gradients
from thunder_amp._cpu import dropout


@pytest.mark.parametrize("probability", [0.0, 1e-9, 0.3, 0.9, 1.0])
@pytest.mark.parametrize("spent", [0, 1, 623, 624])
def test_masks_and_the_generator_are_eagers(spent, probability):
    def draws(draw):
        torch.manual_seed(spent)
        torch.rand(spent), torch.randn(1, dtype=torch.float64)  # which leaves half of a pair in the state
        return [draw(count).tolist() for count in (1, 311, 312, 5000)], torch.get_rng_state().tolist()

    ours = draws(lambda count: dropout.bernoulli_mask([count], probability))
    assert ours == draws(lambda count: torch.empty(count).bernoulli_(probability))


def test_our_kernel_draws_the_masks_wherever_torch_compares_uniform_doubles():
    """A faulty kernel is refused when it is loaded, and then the test above compares torch with itself."""
    first, second = (torch.Generator().manual_seed(0) for _ in range(2))
    uniform = torch.rand(1000, dtype=torch.float64, generator=first)
    torchs = torch.empty(1000, dtype=torch.bool).bernoulli_(0.7, generator=second)
    assert (dropout._kernel() is not None) == torch.equal(torchs, uniform < 0.7)


@pytest.mark.parametrize("jit", [partitioned, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_dropout_saves_a_byte_for_each_element(jit):
    made = []

    def scenario(jit):
        x = torch.randn(130, 130).bfloat16().requires_grad_()
        made.append(jit(lambda x: (F.dropout(x, 0.1), F.dropout(x.t(), 0.5), torch.rand(3))))
        results = made[-1](x)
        return results, gradients(results[:1], x)

    assert_like_eager(scenario, jit, 0)
    saved = thunder.last_traces(made[-1])[-1].results[1]
    assert torch.uint8 in [x.meta.dtype for x in saved]
