"""Autograd's API inside a compiled function, and its transforms around one. The rarer uses run eagerly, and say so."""

import contextlib

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.autograd import functional
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.autograd.support import mlp
from tests.helpers import assert_like_eager, gradients


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Halved(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad / 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent / 2


def coordinates_with_a_history(jit):
    t, net = leaf(6, 1), mlp(1)
    return gradients(jit(lambda t: slope(net(t), t))(t * 2), t, net[0].weight)


def a_hook_removed_at_once(jit):
    def briefly(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad * 0).remove()
        return hidden.exp()

    return gradients(jit(briefly)(x := leaf(3)), x)


def a_hook_on_a_weight(jit):
    def halving(w):
        w.register_hook(lambda grad: grad / 2)
        return w.sin()

    fn, w = jit(halving), leaf(3)
    return [gradients(fn(w), w) for _ in range(2)]


def a_hook_on_what_is_then_overwritten(jit):
    def hooked(x):
        hidden = x * 2
        hidden.register_hook(lambda grad: grad + 1)
        return hidden.relu_()

    return gradients(jit(hooked)(x := leaf(8)), x)


def an_equilibrium_layer(jit):
    layer = nn.Linear(4, 4)

    def solve(x):
        out = (layer(x) + x).tanh()
        start = out.detach().requires_grad_()
        again = (layer(start) + x).tanh()
        out.register_hook(lambda grad: grad + torch.autograd.grad(again, start, grad, retain_graph=True)[0])
        return out

    return gradients(jit(solve)(torch.randn(3, 4)), layer.weight)


def custom_rules_for_jvp_and_vmap(jit):
    x, v = torch.randn(3, 6), torch.randn(3, 6)
    return jit(lambda x, v: (torch.func.jvp(Halved.apply, (x,), (v,)), torch.func.vmap(Halved.apply)(x)))(x, v)


def functional_follows_the_module(jit):
    net, x, v = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), torch.randn(6, 4), torch.randn(6, 4)
    fn = jit(lambda x: (functional.vjp(net, x, v), functional.jvp(func=net, inputs=x, v=v)))
    seen = [fn(x)]
    net.eval().load_state_dict({name: x * 2 for name, x in net.state_dict().items()}, assign=True)
    return [*seen, fn(x)]


def batched_gradients(jit):
    fn, x = jit(lambda x: x.sin() * x.sum()), leaf(5)
    y = fn(x)
    by_vmap = torch.func.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.eye(5))
    hessian = functional.hessian(lambda x: fn(x).square().sum(), x, vectorize=True)
    return functional.jacobian(fn, x, vectorize=True), by_vmap, hessian


def a_dual_cotangent(jit):
    y = jit(lambda x: x.sin() * x)(x := leaf(5))
    with forward_ad.dual_level():
        (grad,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.randn(5), torch.randn(5)))
        return tuple(forward_ad.unpack_dual(grad))


def an_unused_result_of_a_reentrant_checkpoint(jit):
    fn, x, w = (
        jit(lambda x, w: checkpoint(lambda *xs: (xs[0].sin(), xs[1].cos()), x, w, use_reentrant=True)),
        leaf(3),
        leaf(3),
    )
    return gradients(fn(x, w)[0], x, w)


def anomaly_detection(jit):
    with torch.autograd.set_detect_anomaly(True):
        return gradients(jit(lambda x: (hidden := x.sin(), hidden.exp()))(x := leaf(3)), x)


def a_backward_that_asks_which_results_were_used(jit):
    class Choosy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first * 5 if second is None else first + second

    return gradients(jit(lambda x: Choosy.apply(x))(x := leaf(3))[0], x)


def features_made_outside(jit):
    t, net = leaf(6, 1), mlp(2)
    return jit(lambda t, features: slope(net(torch.cat([t, features], 1)), t))(t, t.sin())


def a_score_made_outside(jit):
    return jit(slope)(mlp()(x := leaf(6, 4)), x)


def a_weight_that_is_hooked_later(jit):
    fn, w = jit(lambda w: slope(w.square(), w)), leaf(4)
    before = fn(w)
    w.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return before, fn(w)


def a_hook_that_an_inner_gradient_passes(jit):
    def hooked(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad * 3)
        return slope(hidden.exp(), x)

    return jit(hooked)(leaf(3))


def handles_that_leave(jit):
    def hooked(x):
        hidden = x.sin()
        return hidden.exp(), hidden.register_hook(lambda grad: grad * 0), x.register_hook(lambda grad: grad / 2)

    fn, x, seen = jit(hooked), leaf(4), []
    for _ in range(2):
        y, inner, outer = fn(x)
        inner.remove()
        seen.append(gradients(y, x))
        outer.remove()
    return seen


def a_hook_on_a_node(jit):
    def watched(x):
        hidden = x.sin()
        hidden.grad_fn.register_prehook(log.append)
        return hidden.exp()

    fn, x, log = jit(watched), leaf(4), []
    return [gradients(fn(x), x) for _ in range(2)], log


def hooks_for_saved_tensors(jit):
    def measured(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            return x.sin()

    fn, sizes = jit(measured), []
    return [fn(leaf(4)) for _ in range(2)], sizes


def a_side_loss_from_a_reentrant_checkpoint(jit):
    def model(x):
        side = []
        return checkpoint(lambda x: side.append(x.square().sum()) or x.sin(), x, use_reentrant=True).sum() + side[0]

    return gradients(jit(model)(x := leaf(4)), x)


def transforms_around(jit):
    fn, x = jit(lambda x: (x.sin() * x).sum()), torch.randn(3, 4)
    return fn(x), torch.func.grad(fn)(x), torch.func.vmap(fn)(x), torch.func.jvp(fn, (x,), (x,))


def a_dual_input(jit):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(4), torch.randn(4))
        return tuple(forward_ad.unpack_dual(jit(lambda x: x.sin() * x)(dual)))


COMPILED = [
    *(coordinates_with_a_history, a_hook_on_a_weight, a_hook_on_what_is_then_overwritten),
    *(an_equilibrium_layer, custom_rules_for_jvp_and_vmap, functional_follows_the_module, batched_gradients),
    *(a_dual_cotangent, an_unused_result_of_a_reentrant_checkpoint, anomaly_detection),
]
EAGER = [
    *(features_made_outside, a_score_made_outside, a_weight_that_is_hooked_later, a_hook_that_an_inner_gradient_passes),
    *(handles_that_leave, a_hook_on_a_node, hooks_for_saved_tensors, a_side_loss_from_a_reentrant_checkpoint),
    *(a_hook_removed_at_once, transforms_around, a_dual_input, a_backward_that_asks_which_results_were_used),
]


@pytest.mark.parametrize("scenario", COMPILED + EAGER)
def test_like_eager(scenario):
    with pytest.warns(thunder_amp.FallbackWarning) if scenario in EAGER else contextlib.nullcontext():
        assert_like_eager(scenario)
