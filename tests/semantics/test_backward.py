"""Gradients: their dtypes, custom Functions, checkpoints, hooks, grad modes and writes in place."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, gradients, unfused

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_a_float32_island_stays_float32_wherever_backward_is_called():
    def mixed(x, low, high):
        with torch.autocast("cpu", enabled=False):
            gate = F.linear(x, high).softmax(-1)
        return F.linear(x, low), gate

    def scenario(jit, backward_region):
        x, low, high = leaves((4, 6), (3, 6), (3, 6))
        with torch.autocast("cpu", BF16):
            outputs = jit(mixed)(x, low, high)
        with torch.autocast("cpu", FP16, enabled=backward_region and jit is unfused):
            return outputs, gradients(outputs, x, low, high)

    for backward_region in (False, True):
        assert_like_eager(functools.partial(scenario, backward_region=backward_region))


def test_each_gradient_has_its_inputs_dtype():
    def scenario(jit):
        x, w = torch.randn(2, 4, dtype=FP16, requires_grad=True), torch.randn(3, 4, requires_grad=True)
        with torch.autocast("cpu", BF16):
            return gradients(jit(F.linear)(x, w), x, w)

    assert_like_eager(scenario)


def test_inputs_of_unused_outputs_get_no_gradient():
    def heads(x, a, b):
        hidden = x.tanh()
        return hidden @ a, (hidden @ b).log(), hidden.argmax()

    def scenario(jit):
        fn, (x, a, b) = jit(heads), leaves((2, 3), (3, 3), (3, 3))
        with torch.autocast("cpu"):
            return [gradients(fn(x, a, b)[index], x, a, b) for index in (0, 1, 0)]

    assert_like_eager(scenario)


def test_retained_graph_and_freed_graph():
    (x,) = leaves((3,))
    y = unfused(lambda x: x.exp().sin())(x).sum()
    first, second = (torch.autograd.grad(y, x, retain_graph=keep)[0] for keep in (True, False))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def make_function(cast_inputs, log):
    class Gram(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x, scale):
            ctx.save_for_backward(x)
            ctx.scale = scale
            return x @ x.T

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            log.append((torch.is_autocast_enabled("cpu"), grad * 2))
            return (grad + grad.T) @ x * ctx.scale, None

    return Gram


@pytest.mark.parametrize("cast_inputs", [None, FP32])
def test_custom_fwd_and_custom_bwd(cast_inputs):
    def scenario(jit):
        log, (x, w), seen = [], leaves((3, 4), (4, 4)), []
        function = make_function(cast_inputs, log)
        fn = jit(lambda x, w, scale: function.apply(x @ w, scale))
        for scale in (1.0, 1.0, -0.5):
            with torch.autocast("cpu", BF16):
                y = fn(x, w, scale)
            seen += [y, len(log), gradients(y, x, w)]
        return seen, log

    assert_like_eager(scenario)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(x, step=0.5):
        return (x / step).round() * step

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.step = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * ctx.step, None


def test_a_function_with_setup_context():
    def scenario(jit):
        (x,) = leaves((5,))
        y = jit(lambda x: Rounded.apply(x) * x)(x)
        return y, gradients(y, x)

    assert_like_eager(scenario)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["around the compiled function", "inside it"])
def test_checkpoints_redraw_the_same_dropout(reentrant, inside):
    def scenario(jit):
        block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Tanh(), nn.Linear(6, 6))
        inner = block if inside else jit(block)

        def run(x):
            return F.dropout(checkpoint(inner, x * 2, use_reentrant=reentrant), 0.5)

        fn, (x,), seen = jit(run) if inside else run, leaves((4, 6)), []
        for _ in range(2):
            with torch.autocast("cpu", FP16):
                y = fn(x)
            seen += [y, gradients(y, x, *block.parameters()), torch.rand(1)]
        return seen

    assert_like_eager(scenario)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_reentrant_checkpoint_refuses_keywords(requires_grad):
    fn = unfused(lambda x: checkpoint(lambda x, scale=1: x * scale, x, scale=2, use_reentrant=True))
    with pytest.raises(ValueError, match="Unexpected keyword arguments: scale"):
        fn(torch.ones(2, requires_grad=requires_grad))


def test_a_reentrant_checkpoint_warns_that_its_weights_get_no_gradient():
    layer = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        assert not unfused(lambda x: checkpoint(layer, x, use_reentrant=True))(torch.ones(2)).requires_grad


def test_a_checkpoint_saves_less():
    def saved_bytes(fn):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            unfused(fn)(*leaves((64, 4), (4, 64)))
        return sum(sizes)

    def block(x, w):
        return (x @ w).tanh() @ w.T

    assert saved_bytes(lambda *args: checkpoint(block, *args, use_reentrant=False)) < saved_bytes(block) / 4


def test_hooks_inside_and_outside():
    def scenario(jit):
        log, (x, w) = [], leaves((2, 3), (3, 3))

        def hooked(x, w, log):
            hidden = x @ w
            mask = hidden > 0
            hidden.register_hook(lambda grad: log.append(grad))
            hidden.register_hook(lambda grad: grad * mask)
            return hidden.tanh()

        w.register_hook(lambda grad: log.append(grad.dtype))
        fn, logs = jit(hooked), [[], []]
        for inner_log in logs:
            with torch.autocast("cpu"):
                log.append(gradients(fn(x, w, inner_log), x, w))
        return log, logs

    assert_like_eager(scenario)


@pytest.mark.parametrize("hook", [torch.Tensor.double, lambda grad: grad[:1]], ids=["dtype", "shape"])
def test_the_hook_of_an_overwritten_tensor_must_keep_the_gradients_form(hook):
    def hooked(x):
        y = x * 2
        y.register_hook(lambda grad: hook(grad))
        return y.mul_(2)

    y = unfused(hooked)(torch.ones(3, requires_grad=True))
    with pytest.raises(RuntimeError, match="hook changed the shape or the dtype"):
        y.sum().backward()


def test_a_hook_that_only_looks_at_an_expanded_gradient():
    class Flattening(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.contiguous().as_strided((4, 3), (3, 1)) * 2

    def hooked(x):
        y = Flattening.apply(x)
        y.register_hook(lambda grad: None)
        return y.add_(2).sum(0)

    def scenario(jit):
        (x,) = leaves((4, 3))
        return gradients(jit(hooked)(x), x)

    assert_like_eager(scenario)


def test_grad_scaler_and_tied_weights():
    def scenario(jit):
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
        model[1].weight = model[0].weight
        compiled, optimizer = jit(model), torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=2.0**19), []
        for _ in range(6):  # the first steps overflow and are skipped
            ids = torch.randint(7, (5,))
            with torch.autocast("cpu", FP16):
                loss = F.cross_entropy(compiled(ids), ids.flip(0))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            seen += [loss, scaler.get_scale()]
        return seen, model[0].weight

    assert_like_eager(scenario)


def test_grad_modes_outside_and_inside():
    def parts(x, w):
        with torch.no_grad():
            frozen = x @ w
        with torch.enable_grad():
            live = x @ w
        return frozen, live, (x @ w).detach(), w.detach(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def scenario(jit):
        fn, (x, w), seen = jit(parts), leaves((2, 3), (3, 3)), []
        for mode in (torch.no_grad, torch.enable_grad, torch.no_grad):
            # With its cache, eager in torch 2.10 would reuse the cast that it made under no_grad.
            with mode(), torch.autocast("cpu", cache_enabled=False):
                result = fn(x, w)
                seen += [result, [y.requires_grad for y in result[:4]], torch.is_grad_enabled()]
            seen.append(gradients(result[1], w))
        with torch.inference_mode(), torch.autocast("cpu"):
            y = jit(F.linear)(torch.randn(2, 3), w)
        return seen, y, y.is_inference()

    assert_like_eager(scenario)


def test_writes_to_inputs():
    def update(hidden, residual, buffer, counter):
        hidden += residual
        hidden.relu_()
        buffer[1:].copy_(hidden[0])
        counter.add_(1)
        return hidden, hidden * 2

    def scenario(jit):
        fn, (a, residual), counter, seen = jit(update), leaves((2, 3), (2, 3)), torch.zeros(()), []
        for _ in range(2):
            hidden, buffer = a * 1, torch.zeros(4)
            same, doubled = fn(hidden, residual, buffer, counter)
            seen += [same is hidden, hidden, buffer, gradients([hidden, doubled, buffer], a, residual)]
        return seen, counter

    assert_like_eager(scenario)


def test_inputs_that_overlap():
    def scenario(jit):
        fn, x, y = jit(lambda a, b: (b + 1, a.mul_(2), b + 1)), torch.randn(4), torch.randn(4)
        return fn(x, y), fn(x, x.view(4))

    assert_like_eager(scenario, thunder_amp.jit)


def test_outputs_can_be_written_into_and_views_stay_views():
    def scenario(jit):
        x, w = leaves((2, 2, 3), (3, 3))
        y = jit(F.linear)(x, w)
        y += 1
        base = torch.zeros(2, 2)
        jit(lambda base: base.T[0])(base).add_(1)
        return y, gradients(y, x, w), base

    assert_like_eager(scenario)


def test_a_write_to_a_saved_value_raises_as_in_eager():
    def spoil(x):
        y = x.exp()
        y += 1
        return y

    with pytest.raises(RuntimeError, match="inplace operation"):
        unfused(spoil)(*leaves((2,))).sum().backward()


def test_a_gradient_inside_is_traced():
    def penalty(x, w):
        (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        return slope.square().sum()

    def scenario(jit):
        x, w = leaves((2, 3), (3, 3))
        with torch.autocast("cpu"):
            y = jit(penalty)(x, w)
        return y, gradients(y, w)

    assert_like_eager(scenario, tolerance=ROUNDED)


def test_batch_norm_statistics_follow_train_and_eval():
    def scenario(jit):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=0.5))
        compiled, seen = jit(model), []
        with torch.autocast("cpu"):
            for training in (False, True, True, False):
                seen.append(compiled.train(training)(torch.randn(6, 3)))
        return seen, list(model.buffers()), gradients(seen[1], *model.parameters())

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("reduce", ["amax", "mean"])
def test_a_sparse_product_keeps_the_places_of_its_maxima(reduce):
    """Its kernel does so only in grad mode, and its backward reads them unchecked."""

    def scenario(jit):
        edges, features = torch.randn(5, 6).relu(), torch.randn(6, 4, requires_grad=True)
        gather = jit(lambda x: torch.sparse.mm(edges.to_sparse_csr(), x * 2, reduce).sin(), fullgraph=True)
        y = gather(features)
        return y, gradients(y, features)

    assert_like_eager(scenario)


def _scale_and_bend(x, weight):
    return (x @ weight).tanh()


def _bend_if_positive(x, weight):
    if weight.sum() > 0:
        return (x @ weight).tanh()
    return x @ weight


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("fn", [_scale_and_bend, _bend_if_positive])
def test_a_torchscript_function_gives_its_arguments_their_gradients(fn):
    def scenario(jit):
        scripted, seen = torch.jit.script(fn), []
        compiled = jit(lambda x, weight: scripted(x, weight=weight) * 2)
        for sign in (1, -1):
            (x,), weight = leaves((2, 3)), nn.Parameter(sign * torch.rand(3, 3))
            with torch.autocast("cpu"):
                y = compiled(x, weight)
            seen += [y, gradients(y, x, weight)]
        return seen

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_torchscript_function_in_place_of_another():
    def scenario(jit):
        call = jit(lambda fn, x: fn(x, -x))
        return [call(torch.jit.script(fn), torch.ones(2, 2)) for fn in (_scale_and_bend, _bend_if_positive)]

    assert_like_eager(scenario)


def test_a_legacy_constructor_keeps_its_arguments_gradient():
    def scenario(jit):
        (x,) = leaves((2, 3))
        return gradients(jit(lambda x: torch.Tensor(x) * 2)(x), x)

    with pytest.warns(thunder_amp.FallbackWarning, match="x is used in a call that hides its gradient"):
        assert_like_eager(scenario)


def test_a_hidden_state_that_is_detached_in_place():
    def scenario(jit):
        (weight,), hidden, seen = leaves((3, 3)), torch.ones(3), []
        step = jit(lambda hidden: (hidden.detach_() @ weight).tanh())
        for _ in range(3):
            earlier, hidden = hidden, step(hidden)
            seen += [earlier.requires_grad, gradients(hidden, weight)]
        return seen

    with pytest.warns(thunder_amp.FallbackWarning, match="requires_grad of a tensor from outside"):
        assert_like_eager(scenario)


def test_a_sparse_result_takes_a_dense_gradient():
    def scenario(jit):
        (x,) = leaves((2, 3))
        jit(lambda x: (x * 2).to_sparse())(x).sum().backward()
        return x.grad

    with pytest.warns(thunder_amp.FallbackWarning, match="A sparse result needs a gradient"):
        assert_like_eager(scenario)
