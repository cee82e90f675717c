"""Hugging Face models return their logits, hidden states and caches beside the loss."""

import pytest
import torch

from tests.autograd.support import Products
from tests.helpers import ROUNDED, assert_like_eager
from tests.models import zoo


@pytest.mark.parametrize("make", [zoo.gpt2, pytest.param(zoo.llama, marks=pytest.mark.slow)])
def test_saliency_on_hidden_states_repeats_no_product(make):
    def scenario(jit):
        model = make()
        with torch.autocast("cpu"):
            out = jit(model)(**zoo.text(), output_hidden_states=True)
        saliency = torch.autograd.grad(out.loss, [*out.hidden_states, out.logits], retain_graph=True)
        with Products() as products:
            out.loss.backward()
        return saliency, model.get_input_embeddings().weight.grad, products.count

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.slow
@pytest.mark.parametrize("make", [zoo.gpt2, zoo.llama])
def test_a_hessian_vector_product(make):
    def scenario(jit):
        model = make()
        model.set_attn_implementation("eager")  # torch's fused attention has no second derivative
        weights = list(model.parameters())
        slopes = torch.autograd.grad(jit(model)(**zoo.text()).loss, weights, create_graph=True)
        products = torch.autograd.grad(slopes, weights, [torch.randn_like(weight) for weight in weights])
        return torch.cat([product.flatten() for product in products])

    assert_like_eager(scenario, tolerance=1e-4)
