"""The weights' gradients reach autograd bucket by bucket, while the backward is still running."""

import functools
import weakref

import pytest
import thunder
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.autograd.support import Products, large_layers
from tests.helpers import ROUNDED, assert_like_eager, assert_same, gradients, regions, unfused


def nodes_of(output):
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in found and "Thunder" in type(node).__name__:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


@pytest.mark.parametrize("autocast", [False, True])
def test_the_last_layers_gradient_arrives_early(autocast):
    model, products, arrivals = large_layers(), Products(), {}
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrivals.update({name: products.count}))
    with torch.autocast("cpu", enabled=autocast):
        y = unfused(model)(torch.randn(4, 512))
    with products:
        y.sum().backward()
    assert products.count == 15
    assert arrivals["7.0.weight"] == arrivals["7.0.bias"] < products.count / 2


def test_a_small_backward_is_one_node():
    model = nn.Sequential(nn.Linear(1000, 1000), nn.ReLU(), nn.Linear(1000, 1000))
    assert len(nodes_of(unfused(model)(torch.randn(2, 1000)))) == 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_optimizer_that_steps_inside_hooks(checkpointed):
    def scenario(jit):
        model, losses = large_layers(), []
        model[-1][0].weight = model[0][0].weight  # complete only at the end
        model.append(nn.Linear(512, 512))
        optimizers = {parameter: torch.optim.SGD([parameter], 0.5) for parameter in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        fn, x = (
            jit(lambda x: checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)),
            torch.randn(4, 512),
        )
        for _ in range(3):
            with torch.autocast("cpu"):
                losses.append((fn(x).float() - 1).square().mean())
            losses[-1].backward()
        return losses, model[0][0].weight

    assert_like_eager(scenario, tolerance=1e-3)


def test_partial_and_repeated_backwards():
    def scenario(jit):
        model = large_layers()
        loss = jit(model)(torch.randn(4, 512)).square().sum()
        biases = [layer[0].bias for layer in model]
        return [torch.autograd.grad(loss, biases[index], retain_graph=True) for index in (7, 0, 3)], gradients(
            loss, *biases
        )

    assert_like_eager(scenario)


def test_saved_values_are_freed_bucket_by_bucket():
    model, saved, alive = large_layers(), [], []

    def pack(tensor):
        if tensor.shape == (4, 512):
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    compiled = unfused(model)
    compiled(torch.randn(4, 512))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = compiled(torch.randn(4, 512)).sum()
    model[4][0].weight.register_hook(lambda _: alive.append(len({id(ref()) for ref in saved if ref() is not None})))
    loss.backward()
    assert alive == [5]  # the input, and the results of the first four layers


@pytest.mark.slow
def test_cutting_adds_no_kernel(monkeypatch):
    model, counts, results = large_layers(), [], []
    for least in (0, 1 << 40):
        monkeypatch.setattr("thunder_amp._autograd.buckets._LEAST_TO_CUT", least)
        compiled = thunder_amp.jit(lambda x: model(x))
        with torch.autocast("cpu"):
            y = compiled(torch.ones(4, 512))
        counts.append((len(nodes_of(y)), len(regions(thunder.last_backward_traces(compiled)[-1]))))
        results.append(gradients(y, *model.parameters()))
    assert counts[0][0] > counts[1][0] == 1 and counts[0][1] == counts[1][1]
    assert_same(*results, ROUNDED)


def test_a_weight_gets_its_gradient_only_after_its_last_use():
    def scenario(jit):
        weights = [(torch.randn(512, 512) / 20).requires_grad_() for _ in range(9)]

        def update(weight):
            weight.detach().sub_(weight.grad)

        for weight in weights:
            weight.register_post_accumulate_grad_hook(update)
        jit(lambda x: functools.reduce(torch.mm, weights, x))(torch.randn(4, 512)).square().mean().backward()
        return weights

    assert_like_eager(scenario)
