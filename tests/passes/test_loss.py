"""The fused output layer and cross-entropy. Regions run as their graphs, except where a test says otherwise."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients
from thunder_amp._torch.storage import address_of
from thunder_amp._transforms.loss import _bands, _blocks, _guess, _loops

CLASSES = 1100
ONE_ROUNDING = 2**-7

pytestmark = pytest.mark.usefixtures("verified_results")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(_blocks.BLOCK_ELEMENTS, "cpu", 8000)


def lines(compiled):
    return str(thunder.last_traces(compiled)[-1]), str(thunder.last_backward_traces(compiled)[-1:])


class Model(nn.Module):
    def __init__(self, loss, bias=False, tied=False, returns_logits=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, 32, padding_idx=3), nn.Linear(32, CLASSES, bias=bias)
        if tied:
            self.head.weight = self.embed.weight
        self.loss, self.returns_logits = loss, returns_logits

    def forward(self, tokens, labels):
        logits = self.head(self.embed(tokens).sin())
        return self.loss(logits, labels), logits if self.returns_logits else None


def batch(length=9, ignored=-100):
    tokens, labels = torch.randint(6, (3, length)), torch.randint(CLASSES, (3, length))
    labels[0, 2:4], labels[1, 1], labels[2, 1] = ignored, CLASSES - 1, 0
    return tokens, labels


def flat(**options):
    return lambda logits, labels: F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **options)


def smoothed(log_probabilities, labels):
    return F.nll_loss(log_probabilities, labels) - log_probabilities.sum(-1).mean() / CLASSES


WEIGHTS = torch.linspace(0.5, 2, CLASSES)
LOSSES = {
    "mean": flat(),
    "sum": flat(reduction="sum"),
    "none": flat(reduction="none"),
    "smoothed": flat(label_smoothing=0.2),
    "smoothed sum": flat(label_smoothing=0.2, reduction="sum"),
    "smoothed none": flat(label_smoothing=0.2, reduction="none"),
    "class weights": flat(weight=WEIGHTS),
    "class weights none": flat(weight=WEIGHTS, reduction="none"),
    "autocast's own cast": lambda z, y: F.cross_entropy(z.view(-1, CLASSES), y.view(-1)),
    "shifted": lambda z, y: F.cross_entropy(z[..., :-1, :].contiguous().view(-1, CLASSES), y[:, 1:].flatten()),
    "shifted after the cast": lambda z, y: F.cross_entropy(z.float()[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
    "last position": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "in two calls": lambda z, y: F.nll_loss(z.float().log_softmax(-1).flatten(0, 1), y.flatten()),
    "smoothed after a rounded log_softmax": lambda z, y: smoothed(z.flatten(0, 1).log_softmax(-1).float(), y.flatten()),
    "classes in the middle": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "classes in the middle, none": lambda z, y: F.cross_entropy(z[:, :-1].permute(0, 2, 1), y[:, 1:], reduction="none"),
}


def train(made, loss, dtype=torch.bfloat16, scale=1.0, lengths=(9,), ignored=-100, **options):
    def scenario(jit):
        model, seen = Model(loss, **options), []
        made.append(jit(model))
        for length in lengths:
            tokens, labels = batch(length, ignored)
            with torch.autocast("cpu", dtype):
                value, logits = made[-1](tokens, labels)
            of_head, *others = gradients(value * scale, model.head.weight, *model.parameters())
            seen.append((value, logits, others))
            # The rows of absent classes hold the softmax's share alone, which is too small to show beside a label's.
            # Eager's bfloat16 `log_softmax` rounds on the way, which moves that share by a few percent.
            if loss is not LOSSES["smoothed after a rounded log_softmax"]:
                seen.append(of_head[~torch.isin(torch.arange(CLASSES), torch.cat([tokens, labels]))])
        return seen

    return scenario


@pytest.mark.parametrize("returns_logits", [False, True], ids=["blocked", "whole"])
@pytest.mark.parametrize("name", LOSSES)
def test_forms(name, returns_logits):
    made = []
    assert_like_eager(train(made, LOSSES[name], bias=True, returns_logits=returns_logits), partitioned, ONE_ROUNDING)
    forward, backward = lines(made[-1])
    assert "_log_softmax" not in forward + backward
    assert ("blocked_softmax" in forward and "blocked_softmax_backward" in backward) != returns_logits


@pytest.mark.parametrize("ignored", [0, 1, 7, -1])
def test_ignore_index(ignored):
    assert_like_eager(train([], flat(ignore_index=ignored), ignored=ignored), partitioned, ONE_ROUNDING)


@pytest.mark.parametrize("returns_logits", [False, True], ids=["blocked", "whole"])
def test_an_ignore_index_that_changes(returns_logits):
    made, options = [], {}

    def loss(logits, labels):
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), ignore_index=options["ignored"])

    def scenario(jit):
        model, seen = Model(loss, returns_logits=returns_logits), []
        made.append(jit(model))
        for options["ignored"] in (5, 7, 0, 1, -100):
            with torch.autocast("cpu"):
                value, _ = made[-1](*batch(ignored=options["ignored"]))
            seen.append((value, gradients(value, *model.parameters())))
        return seen

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)
    assert thunder.cache_misses(made[-1]) == 2 and "_log_softmax" not in lines(made[-1])[0]


def test_tied_weights_and_changing_lengths():
    made = []
    assert_like_eager(train(made, LOSSES["shifted"], tied=True, lengths=(9, 12, 7)), partitioned, ONE_ROUNDING)
    assert thunder.cache_misses(made[-1]) == 2
    assert "blocked_softmax_backward" in lines(made[-1])[1] and "tied_gradient" in lines(made[-1])[1]


def test_a_changing_length_that_leaves_one_position():
    def loss(logits, labels):
        return flat()(logits[:, :-1], labels[:, 1:])

    assert_like_eager(train([], loss, lengths=(9, 2, 5)), partitioned, ONE_ROUNDING)


def test_a_float16_loss_is_scaled_before_its_gradient_is_rounded():
    """Unscaled, nearly all of the logits' gradient would be below float16's least number."""
    tiny = lambda z, y: flat()(z, y) / 4096  # noqa: E731
    assert_like_eager(train([], tiny, torch.float16, scale=2.0**20), partitioned, 2**-9)


def test_the_loss_itself_has_float32_accuracy():
    model, inputs = Model(flat(label_smoothing=0.1)), batch()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_same(partitioned(model)(*inputs)[0], model(*inputs)[0], 1e-6)


@pytest.mark.parametrize("label", [CLASSES, -1, 2**40])
def test_a_class_out_of_range_raises_as_in_eager(label):
    tokens, labels = batch()
    labels[1, 5] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"), torch.autocast("cpu"):
        partitioned(Model(flat()))(tokens, labels)


def test_classes_masked_with_minus_infinity_and_no_labels_at_all():
    def scenario(jit):
        model, (tokens, labels) = Model(flat(), bias=True), batch()
        with torch.no_grad():
            model.head.bias[256:] = -torch.inf
        compiled = jit(model)
        with torch.autocast("cpu"):
            loss, nothing = compiled(tokens, labels.clamp(max=255))[0], compiled(tokens, labels * 0 - 100)[0]
        return loss, nothing, gradients(loss, *model.parameters())

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)


def test_returned_logits_may_be_written_and_may_have_a_gradient_of_their_own():
    def scenario(jit):
        model = Model(flat(), returns_logits=True)
        with torch.autocast("cpu"):
            loss, logits = jit(model)(*batch())
        logits.mul_(0.5)
        return gradients([loss, logits.float().mean()], *model.parameters())

    assert_like_eager(scenario, partitioned, 2 * ONE_ROUNDING)


@pytest.mark.parametrize("jit", [partitioned, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_returned_logits_outlive_later_calls_and_writes_that_autograd_does_not_see(jit):
    def scenario(jit):
        model, losses = Model(flat(), returns_logits=True), []
        compiled = jit(model)
        for call in range(6):  # large enough, and often enough, for the logits to lie in a kept buffer
            with torch.autocast("cpu"):
                loss, logits = compiled(*batch(40))
            if call % 2:
                logits.data.zero_()
            losses.append(loss)
            del logits
        return [gradients(loss, *model.parameters()) for loss in losses]

    assert_like_eager(scenario, jit, ONE_ROUNDING)


@pytest.mark.slow
def test_returned_logits_are_held_once():
    saved, model = [], thunder_amp.jit(Model(flat(), returns_logits=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x), torch.autocast("cpu"):
        loss, logits = model(*batch())
    loss.backward()
    assert {address_of(x) for x in saved if x.numel() == logits.numel()} == {address_of(logits)}


def test_log_probabilities_with_another_reader_are_left_alone():
    def entropy_too(logits, labels):
        log_probabilities = logits.float().flatten(0, 1).log_softmax(-1)
        return F.nll_loss(log_probabilities, labels.flatten()) + log_probabilities.exp().square().sum()

    made = []
    assert_like_eager(train(made, entropy_too), partitioned, ONE_ROUNDING)
    assert "_log_softmax" in lines(made[-1])[0]


def test_a_second_derivative():
    def scenario(jit):
        head, x, labels = nn.Linear(16, CLASSES), torch.randn(24, 16, requires_grad=True), torch.arange(24)
        with torch.autocast("cpu"):
            loss = jit(lambda x: F.cross_entropy(head(x), labels))(x)
        return gradients(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), head.weight, x)

    assert_like_eager(scenario, partitioned, 4 * ONE_ROUNDING)


@pytest.mark.slow
def test_with_real_kernels_no_allocation_is_as_large_as_the_logits(monkeypatch):
    monkeypatch.setitem(_blocks.BLOCK_ELEMENTS, "cpu", 80_000)
    made = []
    assert_like_eager(train(made, LOSSES["smoothed"], lengths=(100,)), thunder_amp.jit, ONE_ROUNDING)
    thunder_amp.clear_cache()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, torch.autocast("cpu"):
        made[-1](*batch(100))[0].backward()
    sizes = [event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 0 < max(sizes) < 300 * CLASSES * 2 / 2


def test_the_input_of_a_frozen_layer_may_be_written_before_the_backward():
    def scenario(jit):
        head, source = nn.Linear(16, CLASSES).requires_grad_(False), torch.randn(24, 16, requires_grad=True)
        x = source * 2
        loss = jit(lambda x: F.cross_entropy(head(x), torch.arange(24)))(x)
        x.zero_()
        return gradients(loss, source)

    assert_like_eager(scenario, partitioned)


@pytest.fixture
def in_bands(monkeypatch):
    """Lets 150 rows go in bands. The list gets how many results each run of a loop has: 1 for the loss alone."""
    monkeypatch.setattr(_bands, "LEAST_HEIGHT", 4)
    runs, call = [], _loops.AssemblingLoop.__call__
    monkeypatch.setattr(_loops.AssemblingLoop, "__call__", lambda *a: runs.append(len(a[0].result_dims)) or call(*a))
    return runs


UNREDUCED_OR_SMOOTHED = [name for name in LOSSES if "none" in name or "smoothed" in name]


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in UNREDUCED_OR_SMOOTHED])
def test_forms_in_bands(name, in_bands):
    assert_like_eager(train([], LOSSES[name], lengths=(50,) * 3, bias=True), partitioned, ONE_ROUNDING)
    assert in_bands[-5:] == [4, 4, 1, 4, 4]  # a wrong guess, no guess, and a right one


@pytest.mark.parametrize("name", UNREDUCED_OR_SMOOTHED)
def test_a_loss_that_gets_more_than_one_gradient_stays_in_blocks(name, in_bands):
    made = []
    assert_like_eager(train(made, LOSSES[name], lengths=(50,), bias=True), partitioned, ONE_ROUNDING)
    assert "blocked_softmax" in lines(made[-1])[0]


def test_bands_with_tied_weights_and_changing_lengths(in_bands):
    made = []
    assert_like_eager(train(made, LOSSES["shifted"], tied=True, lengths=(50, 61, 3, 200)), partitioned, ONE_ROUNDING)
    assert thunder.cache_misses(made[-1]) == 2 and "banded_softmax_backward" in lines(made[-1])[1]


@pytest.mark.parametrize("frozen", ["embed", "head"])
def test_bands_with_a_frozen_part(frozen, in_bands):
    def scenario(jit):
        model = Model(flat())
        getattr(model, frozen).requires_grad_(False)
        with torch.autocast("cpu"):
            loss = jit(model)(*batch(50))[0]
        return loss, gradients(loss, *(p for p in model.parameters() if p.requires_grad))

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)
    assert set(in_bands) == {2}


def test_bands_with_a_square_weight_that_is_not_transposed(in_bands):
    def scenario(jit):
        x, weight = torch.randn(2100, 512).div(20).requires_grad_(), torch.randn(512, 512, requires_grad=True)
        loss = jit(lambda x, weight: F.cross_entropy(x @ weight, torch.arange(2100) % 512))(x, weight)
        return loss, gradients(loss, x, weight)

    assert_like_eager(scenario, partitioned, 1e-5)
    assert set(in_bands) == {3}


def test_a_layer_whose_factors_a_checkpoint_computes_again_stays_in_blocks(in_bands):
    made = []

    def loss_of(x, weight, labels):
        return F.cross_entropy(checkpoint(lambda: F.linear(x.sin(), weight * 2), use_reentrant=False), labels)

    def scenario(jit):
        x, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (64, CLASSES))
        made.append(jit(loss_of))
        loss = made[-1](x, weight, torch.randint(CLASSES, (64,)))
        return loss, gradients(loss, x, weight)

    assert_like_eager(scenario, partitioned)
    assert "blocked_softmax_backward" in lines(made[-1])[1]


def test_a_float16_gradient_is_finite_though_its_share_of_some_rows_is_not(in_bands):
    def scenario(jit):
        x, weight = torch.ones(150, 16), torch.full((CLASSES, 16), -1.0).index_fill(0, torch.arange(2), 0)
        with torch.autocast("cpu", torch.float16):
            loss = jit(lambda weight: F.cross_entropy(F.linear(x * 200, weight), torch.arange(150) // 75))(
                weight.requires_grad_()
            )
        (loss * 2.0**15).backward()
        assert weight.grad.isfinite().all()
        return weight.grad

    assert_like_eager(scenario, partitioned, 2**-9)
    assert in_bands


def test_nothing_is_guessed_under_hooks_on_saved_tensors(in_bands):
    def scenario(jit):
        model, seen = Model(flat()), []
        compiled = jit(model)
        for _ in range(3):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x), torch.autocast("cpu"):
                loss = compiled(*batch(50))[0]
            seen.append(torch.autograd.grad(loss, list(model.parameters())))
        return seen

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)
    assert in_bands[-6:] == [1, 3] * 3


@pytest.mark.parametrize("repeats", range(1, 12))
def test_guessing_stops_where_it_does_not_pay(repeats):
    """As when a sum is divided by the tokens of several accumulated batches. A hit saves 1 product; a miss wastes 2."""
    guesser, saved = _guess.Guesser(), []
    for step in range(40 * repeats):
        actual, guess = 2.0 + step // repeats, guesser(torch.float32).item()
        guesser.learn(actual)
        saved.append(0 if guess == 0 else 1 if guess == actual else -2)
    assert sum(saved[-20 * repeats :]) == 20 * max(repeats - 4, 0)


@pytest.mark.parametrize("jit", [partitioned, pytest.param(thunder_amp.jit, marks=pytest.mark.slow)])
def test_a_guess_changes_the_work_and_never_the_result(jit, in_bands):
    model, inputs = Model(flat()), batch(50)
    compiled, results = jit(model), {}

    def step(scale):
        in_bands.clear()
        with torch.autocast("cpu"):
            loss = compiled(*inputs)[0]
        if scale is not None:
            found = loss, *torch.autograd.grad(loss * scale, list(model.parameters()))
            assert all(map(torch.equal, found, results.setdefault(scale, found)))
        return list(in_bands)

    right, wrong, none = [3], [3, 3], [1, 3]
    assert [step(1) for _ in range(2)] == [right, right]
    for scale in 0.3, 1:
        assert [step(scale) for _ in range(4)] == [wrong, none, right, right]
    assert [step(scale) for scale in (None, None, 1, 1, 1, 1)] == [[3], [1], none, none, none, right]
    assert [step(0) for _ in range(6)] == [wrong, *[none] * 5]


def test_guessed_gradients_serve_a_retained_graph_and_two_forwards(in_bands):
    def scenario(jit):
        model = Model(flat(), bias=True)
        compiled = jit(model)
        losses = [compiled(*batch(50))[0] for _ in range(2)]
        for loss, scale in (losses[0], 1), (losses[1], 1), (losses[0], 1), (losses[0], -2), (losses[0], 1):
            (loss * scale).backward(retain_graph=True)
        return [p.grad for p in model.parameters()]

    assert_like_eager(scenario, partitioned, 1e-5)
    assert in_bands


def test_bands_raise_for_a_class_out_of_range_and_give_nan_for_no_labels(in_bands):
    def scenario(jit):
        model, (tokens, labels) = Model(flat()), batch(50)
        compiled = jit(model)
        with torch.autocast("cpu"):
            nothing = compiled(tokens, labels * 0 - 100)[0]
            with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
                compiled(tokens, labels * 0 + CLASSES)
        return nothing, gradients(nothing, *model.parameters())

    assert_like_eager(scenario, partitioned)
    assert in_bands
