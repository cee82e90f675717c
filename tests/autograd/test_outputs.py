"""Tensors that leave a compiled function are real points of autograd's graph."""

import gc
import weakref

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.autograd.graphs import Attach, Blocks, Squashes
from tests.autograd.support import dynamo, mlp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, eager, gradients, regions, unfused


def keeping_activation(net):
    kept = {}
    net[0].register_forward_hook(lambda module, args, out: kept.update(activation=out))
    return kept


@pytest.mark.parametrize("jit", [unfused, dynamo, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_grad_cam_from_a_forward_hook(jit):
    def scenario(jit):
        net = mlp()
        kept = keeping_activation(net)
        with torch.autocast("cpu"):
            score = jit(net)(torch.randn(3, 4)).sum()
        return torch.autograd.grad(score, kept["activation"])

    assert_like_eager(scenario, jit, ROUNDED)


def test_hooks_and_retained_gradients_see_the_whole_gradient():
    def autoencode(x, encoder, decoder):
        latent = encoder(x)
        latent.retain_grad()
        return decoder(latent), latent

    def scenario(jit):
        encoder, decoder, seen = mlp(4, 2), mlp(2, 4), []
        decoded, latent = jit(autoencode)(torch.randn(5, 4), encoder, decoder)
        latent.register_hook(lambda grad: seen.append(grad) or grad * 2)
        return gradients([decoded, latent], *encoder.parameters()), latent.grad, seen

    assert_like_eager(scenario)


def test_a_leaf_that_the_function_makes():
    def saliency(ids, table, head):
        embedded = table(ids).requires_grad_()
        return head(embedded), embedded

    def scenario(jit):
        table, head = nn.Embedding(5, 4).requires_grad_(False), mlp().requires_grad_(False)
        score, embedded = jit(saliency)(torch.tensor([1, 3]), table, head)
        return gradients(score, embedded)

    assert_like_eager(scenario)


def test_an_argument_that_the_function_overwrites():
    def scenario(jit):
        x = torch.randn(3, requires_grad=True)
        hidden = x * 2
        return torch.autograd.grad(jit(lambda h: h.tanh_().exp())(hidden).sum(), [hidden, x])

    assert_like_eager(scenario)


def test_independent_losses_have_backwards_of_their_own():
    def scenario(jit):
        generator, critic = mlp(4, 4), mlp()

        def losses(noise, real):
            fake = generator(noise)
            return (critic(fake.detach()) - critic(real)).mean(), -critic(fake).mean()

        with torch.autocast("cpu", cache_enabled=jit is not eager):
            for_critic, for_generator = jit(losses)(torch.randn(5, 4), torch.randn(5, 4))
        weights = [*generator.parameters(), *critic.parameters()]
        seen = [gradients(for_critic, *weights), gradients(for_generator, *weights)]
        with pytest.raises(RuntimeError, match="second time"):
            for_critic.backward()
        return seen

    assert_like_eager(scenario)


def test_a_write_into_an_output_spoils_only_the_backward_that_needs_it():
    def scenario(jit):
        x = torch.randn(3, requires_grad=True)
        saved_result, other = jit(lambda x: (x.exp(), x.sin()))(x)
        saved_result.detach().zero_()
        with pytest.raises(RuntimeError, match="inplace operation"):
            saved_result.sum().backward()
        return gradients(other, x)

    assert_like_eager(scenario)


@pytest.mark.parametrize("used", [0, 1, 2])
def test_an_attached_side_loss_trains_exactly_when_its_carrier_is_used(used):
    def layer(x, w, router):
        side_loss = (x @ router).square().mean()
        return Attach.apply(x @ w, side_loss), side_loss, w.sum()

    def scenario(jit):
        w, router = torch.randn(4, 4, requires_grad=True), torch.randn(4, 2, requires_grad=True)
        return gradients(jit(layer)(torch.randn(4, 4), w, router)[used], w, router)

    assert_like_eager(scenario)


def test_a_custom_backward_runs_only_if_a_gradient_gets_there():
    def scenario(jit):
        log, x = [], torch.randn(3, requires_grad=True)

        class Logged(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, grad):
                log.append("ran")
                return grad

        fn = jit(lambda x: (Logged.apply(x), x.sin()))
        return [(gradients(fn(x)[index], x), len(log)) for index in (1, 0, 1)]

    assert_like_eager(scenario)


@pytest.mark.slow
def test_an_unused_output_costs_no_kernel():
    net, x, counts, results = mlp(4, 8), torch.randn(3, 4), [], []
    for count in (1, 2):
        fn = thunder_amp.jit(lambda x, count=count: ((logits := net(x)).float().logsumexp(-1).mean(), logits)[:count])
        with torch.autocast("cpu"):
            results.append(gradients(fn(x)[0], *net.parameters()))
        counts.append(len(regions(thunder.last_backward_traces(fn)[-1])))
    assert_same(*results, ROUNDED)
    assert 0 < counts[1] <= counts[0] + 1  # the bias's sum no longer shares the loss's kernel


def test_nothing_outlives_the_outputs():
    net = mlp()
    kept = keeping_activation(net)
    compiled = unfused(net)
    compiled(torch.randn(3, 4))
    gc.disable()
    try:
        for run_backward in (False, True):
            x = torch.randn(3, 4)
            score = compiled(x)
            watched = [weakref.ref(y) for y in (x.untyped_storage(), score.grad_fn, kept["activation"].grad_fn)]
            del x
            if run_backward:
                score.sum().backward()
                assert watched[0]() is None
            del score, kept["activation"]
            assert [ref() for ref in watched] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("where", ["inside", "inside, returned", "after", "before"])
def test_a_custom_backward_that_only_none_reaches_runs_on_zeros(where, create_graph):
    def scenario(jit):
        x, router, expert, other = leaves = [torch.randn(3, requires_grad=True) for _ in range(4)]

        def routed():
            return Attach.apply(Squashes.apply(x), router.square().mean()) * expert

        if where == "after":
            results = [Blocks.apply(other, jit(routed)())]
        elif where == "before":
            results = jit(lambda h: [Blocks.apply(other, h), other.sin()])(routed())
        else:
            results = jit(lambda: [Blocks.apply(other, h := routed()), other.sin(), *[h] * ("returned" in where)])()
        options = {"allow_unused": True, "retain_graph": True, "create_graph": create_graph}
        return [torch.autograd.grad(y.sum(), leaves, **options) for y in results[:2]]

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    "fn",
    [
        lambda h: (h, h.view(len(h), 2, 2).transpose(0, 1)),
        lambda h: (y := h * 2, y[1:]),
        lambda h: (y := h * 2, y[1:].t(), y[:, 0][None]),
        lambda h: (y := h * 2, rows := y[1:], rows[0]),
    ],
)
@pytest.mark.parametrize("written", [0, -1])
def test_the_caller_may_write_into_a_returned_view_or_its_base(fn, written):
    def scenario(jit):
        compiled = jit(fn)
        for length in (3, 4, 5):
            x = torch.randn(length, 4, requires_grad=True)
            results = compiled(x * 1)
            results[written].mul_(3)
            yield results, gradients(results, x)

    assert_like_eager(lambda jit: list(scenario(jit)))


def test_a_returned_view_that_the_function_uses_gets_its_whole_gradient():
    def scenario(jit):
        hidden, view, loss = jit(lambda x: (h := x * 2, v := h[1:], v.sin().sum()))(torch.randn(4, requires_grad=True))
        return torch.autograd.grad(loss + view.sum(), [hidden, view])

    assert_like_eager(scenario)


def test_a_sparse_gradient_stays_sparse():
    def scenario(jit):
        table = torch.randn(5, 4, requires_grad=True)
        nn.functional.embedding(torch.tensor([0, 2]), jit(lambda x: x * 2)(table), sparse=True).sum().backward()
        return table.grad.layout, table.grad.to_dense()

    assert_like_eager(scenario)


def test_a_sparse_gradient_beside_a_dense_one():
    def scenario(jit):
        x = torch.randn(5, 4, requires_grad=True)
        outputs = jit(lambda x: (x * 2, x * 3))(x)
        found = []
        for table, other in (outputs, outputs[::-1]):
            loss = nn.functional.embedding(torch.tensor([0, 2]), table, sparse=True).sum() + other.sum()
            found += torch.autograd.grad(loss, x, retain_graph=True)
        return found

    assert_like_eager(scenario)
