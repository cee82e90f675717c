"""Backwards with create_graph=True through a compiled function."""

import gc
import weakref

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.autograd.graphs import Attach
from tests.autograd.support import dynamo
from tests.backends import partitioned
from tests.helpers import ROUNDED, assert_like_eager, eager, gradients, unfused


def penalty(score, x):
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return slope.float().square().sum()


class Cube(torch.autograd.Function):
    """Its backward is a Function too, whose own backward is not the derivative."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * Square.apply(*ctx.saved_tensors) * ctx.scale, None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0].cos()


@torch.library.custom_op("thunder_amp_tests::smooth", mutates_args=())
def smooth(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


smooth.register_fake(torch.empty_like)
smooth.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos() * 3,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), middle, nn.Linear(4, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x))).tanh()


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def with_backward_hooks():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    module[0].register_full_backward_pre_hook(lambda module, grads: (grads[0] / 2,))
    module[1].register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,))
    return module


def hooked_and_overwritten(x):
    x = x * 2
    x.register_hook(lambda grad: None if grad is None else grad * 3)
    return x.tanh_()


def clipped(x):
    x.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return x.sin()


class SeesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, first_grad, second_grad):
        return first_grad * (2 if second_grad is None else 5)


MIDDLES = {
    "an attached loss": lambda: lambda x: Attach.apply(x, x.square().mean()).sin(),
    "a hook that clips": lambda: clipped,
    "a Function that tells None from zeros": lambda: lambda x: SeesNone.apply(x)[0].exp(),
    "a module's backward hooks": with_backward_hooks,
    "a hook on what is then overwritten": lambda: hooked_and_overwritten,
    "a Function in a checkpoint": lambda: lambda x: checkpoint(Scaled.apply, x, use_reentrant=False),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.5), nn.SiLU(), nn.Dropout(0.25)),
    "in place": lambda: nn.Sequential(nn.SiLU(inplace=True), nn.Linear(4, 4), nn.LeakyReLU(0.2, inplace=True)),
    "norms": lambda: nn.Sequential(nn.Mish(), nn.BatchNorm1d(4), nn.GroupNorm(1, 4), nn.LayerNorm(4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "a Function in a Function's backward": lambda: lambda x: Cube.apply(x, 0.5),
    "a custom operator": lambda: smooth,
    "a checkpoint": lambda: lambda x: checkpoint(lambda x: F.dropout(x.sin(), 0.5).exp(), x, use_reentrant=False),
    "complex numbers": lambda: lambda x: ((z := torch.complex(x, x.cos())) * z.conj().sin()).real,
    "a determinant": lambda: lambda x: x * torch.linalg.det(x[:4].float() + torch.eye(4)),
    "sizes that depend on values": lambda: lambda x: x * x[x > 0].square().sum(),
    "an opaque call": lambda: Recurrent(4, 4),
}


def penalized(middle, autocast):
    def scenario(jit):
        model, seen = Around(middle()), []
        compiled = jit(model)
        for batch in (5, 6, 7):
            x = torch.randn(batch, 4, requires_grad=True)
            with torch.autocast("cpu", enabled=autocast, cache_enabled=jit is not eager):
                score = compiled(x.sin())
            seen += [score, gradients(score.mean() + penalty(score, x), x, *model.parameters()), torch.rand(())]
        return seen, list(model.buffers())

    return scenario


@pytest.mark.parametrize("name", MIDDLES)
def test_a_gradient_penalty(name):
    assert_like_eager(penalized(MIDDLES[name], autocast=False), tolerance=1e-4)


@pytest.mark.parametrize("jit", [unfused, dynamo, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_dtypes_masks_and_custom_backwards_are_the_forwards(jit):
    scenario = penalized(lambda: lambda x: Scaled.apply(F.dropout(x, 0.5)), autocast=True)
    assert_like_eager(scenario, jit, ROUNDED)


@pytest.mark.parametrize("jit", [unfused, dynamo])
def test_a_force_field_trains(jit):
    def scenario(jit):
        net = nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 1))

        def energy(positions):
            first, second = torch.triu_indices(5, 5, 1)
            distances = (positions[first] - positions[second]).norm(dim=-1, keepdim=True)
            return net((-((distances - torch.linspace(0, 3, 6)) ** 2)).exp()).float().sum()

        compiled, optimizer, losses = jit(energy), torch.optim.SGD(net.parameters(), 0.05), []
        positions, wanted = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3)
        for _ in range(5):
            with torch.autocast("cpu"):
                total = compiled(positions)
            forces = -torch.autograd.grad(total, positions, create_graph=True)[0]
            losses.append(F.mse_loss(forces, wanted) + 0.01 * total.square())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
        return losses

    assert_like_eager(scenario, jit, 1e-3)


def test_gradcheck_of_the_first_three_orders():
    fn = unfused(lambda x, w: (x @ w).tanh().softmax(-1) * x.sum())
    inputs = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(fn, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fn, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x, w: torch.autograd.grad(fn(x, w).square().sum(), x, create_graph=True), inputs
    )


def test_a_hessian_for_a_returned_activation():
    def scenario(jit):
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        score, hidden = jit(lambda x: ((hidden := (x @ w).tanh()).pow(3).sum(), hidden))(x)
        return torch.autograd.grad(penalty(score, hidden), [hidden, w])

    assert_like_eager(scenario)


@pytest.mark.parametrize("slopes", [1, 2])
@pytest.mark.parametrize("with_score", [False, True])
def test_an_attached_loss_counts_once_in_each_backward(slopes, with_score):
    def scenario(jit):
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        score = jit(lambda x: Attach.apply(x, w.square().sum()).sin())(x)
        loss = sum(penalty(score, x) for _ in range(slopes))
        return gradients(loss + score.sum() if with_score else loss, x, w)

    assert_like_eager(scenario)


def test_an_output_that_its_own_op_saves_gets_its_whole_gradient():
    def scenario(jit):
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        y, seen = jit(lambda x: (x @ w).tanh())(x), []
        loss = penalty(y, x)
        alone = torch.autograd.grad(loss, y, retain_graph=True)
        y.register_hook(seen.append)
        return alone, gradients(loss + y.sum(), x, w), seen

    assert_like_eager(scenario)


@pytest.mark.parametrize("last", [torch.sin, torch.sigmoid, lambda x: F.layer_norm(x, (3,)), lambda x: x.norm()])
def test_a_penalty_reaches_an_output_only_where_eagers_does(last):
    def scenario(jit):
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        y, seen = jit(lambda x: last(x @ w))(x), []
        loss = penalty(y * torch.arange(3.0), x)
        y.register_hook(seen.append)
        return gradients(loss, x, w), seen

    assert_like_eager(scenario, tolerance=1e-4)


def test_the_hook_of_an_output_outlives_the_tensor():
    def scenario(jit):
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        score, hidden = jit(lambda x: ((hidden := x @ w).sin(), hidden))(x)
        hidden.register_hook(lambda grad: grad * 3)
        del hidden
        return gradients(penalty(score, x), x, w)

    assert_like_eager(scenario)


def test_a_gradient_taken_inside_can_be_differentiated_twice_more():
    def scenario(jit):
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        return gradients(penalty(jit(lambda x: penalty((x @ w).tanh(), x))(x), x), x, w)

    assert_like_eager(scenario)


@pytest.mark.parametrize("afterwards", ["freed", "overwritten"])
def test_an_input_that_the_first_order_does_not_save_is_not_needed(afterwards):
    def scenario(jit):
        model, x = Around(nn.Dropout(0.5)), torch.randn(5, 4, requires_grad=True)
        hidden = x * 2
        compiled, memory = jit(model), weakref.ref(hidden.untyped_storage())
        with torch.autocast("cpu"):
            score = compiled(hidden)
        if afterwards == "overwritten":
            hidden.zero_()
        del hidden
        gc.collect()
        assert memory() is None
        return gradients(penalty(score, x), x, model.first.weight)

    assert_like_eager(scenario, tolerance=ROUNDED)


def test_the_first_order_stays_compiled_and_the_second_frees_its_graph():
    model, x = Around(nn.Tanh()), torch.randn(5, 4, requires_grad=True)
    compiled = unfused(model)
    for _ in range(2):
        score = compiled(x)
        (score.sum() + penalty(score, x)).backward()
    assert thunder.cache_misses(compiled) == 1 and thunder.cache_hits(compiled) == 1
    node = weakref.ref(score.grad_fn)
    del score
    assert node() is None


def test_a_checkpoint_around_the_compiled_function():
    def scenario(jit):
        model, x = Around(nn.Dropout(0.5)), torch.randn(5, 4, requires_grad=True)
        score = checkpoint(jit(model), x.sin(), use_reentrant=False)
        return gradients(score.sum() + penalty(score, x), x, *model.parameters())

    assert_like_eager(scenario)


@pytest.mark.parametrize("jit", [eager, unfused])
def test_eagers_errors(jit):
    class Once(Scaled):
        backward = staticmethod(torch.autograd.function.once_differentiable(Scaled.backward))

    x, w = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        penalty(jit(lambda x: Once.apply(x).square())(x), x).backward()

    fn = jit(lambda x: (x * w).sin())
    score = fn(x)
    score.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        penalty(score, x)

    score = fn(x)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        penalty(score, x)


def test_what_cannot_be_replayed_says_so():
    model, x = Around(lambda x: checkpoint(smooth, x, use_reentrant=False)), torch.randn(5, 4, requires_grad=True)
    with pytest.raises(thunder_amp.UnsupportedError, match="inside a checkpoint"):
        penalty(unfused(model)(x), x)


class Classifier(nn.Linear):
    def forward(self, x):
        return F.cross_entropy(super().forward(x).float(), torch.arange(len(x)))


# Large enough for the passes that save other things than autograd would.
TUNED = {
    "channels last": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)),
        (4, 3, 16, 16),
    ),
    "masks in bytes": (lambda: nn.Sequential(nn.Dropout(0.3), nn.Linear(256, 256), nn.Dropout(0.3)), (128, 256)),
    "attention": (lambda: nn.TransformerEncoderLayer(64, 2, 128, activation="gelu", batch_first=True), (4, 64, 64)),
    "a fused loss": (lambda: Classifier(64, 5000), (256, 64)),
}


@pytest.mark.parametrize("name", TUNED)
def test_after_the_passes_for_speed(name):
    def scenario(jit):
        make, shape = TUNED[name]
        model, x = make(), torch.randn(shape, requires_grad=True)
        with torch.autocast("cpu", cache_enabled=jit is not eager):
            y = jit(model)(x * 2)
        return gradients(penalty(y.float().sin(), x), x, *(w for w in model.parameters() if w.ndim > 1))

    assert_like_eager(scenario, partitioned, ROUNDED)


def test_an_output_is_not_reached_by_way_of_what_its_op_saves_of_its_arguments():
    def scenario(jit):
        base, exponent = (torch.rand(3).add(1).requires_grad_() for _ in range(2))
        power, seen = jit(lambda a, b: a.exp() ** b)(base, exponent), []
        power.register_hook(seen.append)
        (slope,) = torch.autograd.grad(power.sum(), base, create_graph=True)
        return gradients(slope, base, exponent), seen

    assert_like_eager(scenario)


def test_a_custom_backward_with_a_closure_keeps_its_defaults():
    def fn(x):
        mask = x.detach() > 0

        class Masked(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, grad, gain=3.0, *, shift=1.0):
                return grad * mask * gain + shift

        return Masked.apply(x).sin()

    def scenario(jit):
        x = torch.randn(5, requires_grad=True)
        return torch.autograd.grad(jit(fn)(x).sum(), x, create_graph=True)

    assert_like_eager(scenario)
