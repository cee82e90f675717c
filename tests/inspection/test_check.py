"""`check` passes honest models, and fails on faults that are planted where only the compiled run meets them."""

import collections
import copy
import dataclasses
import json
import random

import pytest
import thunder
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_like_eager, assert_same, eager, gradients, may_fall_back, unfused
from thunder_amp import check, find_overflow

aten = torch.ops.aten


def model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 4))


@pytest.fixture(autouse=True)
def _autocast():
    with torch.autocast("cpu", torch.bfloat16):
        yield


class Plant(thunder.Transform):
    """A compiler's bug: it spoils the results of one operator."""

    def __init__(self, operator, spoil):
        self.operator, self.spoil = operator, spoil

    def transform_trace_post_optimization(self, trace, **kwargs):
        def spoilt(*args, **kwargs):
            return self.spoil(self.operator(*args, **kwargs))

        return trace.derive(
            "A fault", [op.from_bsym(target=spoilt) if op.target is self.operator else op for op in trace.ops]
        )


def test_an_honest_model_with_a_policy(jit):
    verdict = check(jit(model(), policy={"4": torch.float32}), torch.randn(5, 8))
    assert verdict.ok and verdict.module is None and str(verdict).startswith("OK")
    assert verdict.comparisons[0].dtype is torch.float32
    assert {c.name for c in verdict.comparisons if c.kind == "gradient"} == dict(model().named_parameters()).keys()


def test_a_function(jit):
    net, scale = model(), torch.ones(4, requires_grad=True)
    verdict = check(jit(lambda x, *, power: (net(x) * scale).pow(power).mean()), torch.randn(5, 8), power=2)
    assert verdict.ok and sum(c.kind == "gradient" for c in verdict.comparisons) == 7
    assert "net.2.weight" in [c.name for c in verdict.comparisons]


@pytest.mark.parametrize("slots", [False, True])
def test_the_fields_of_a_dataclass_are_compared(slots):
    output, layer = dataclasses.make_dataclass("Output", ["y"], slots=slots), nn.Linear(8, 2, bias=False)
    verdict = check(unfused(lambda x: output(layer(x))), torch.randn(5, 8))
    assert verdict.ok and [c.name for c in verdict.comparisons] == ["output.y", "layer.weight"]


def test_a_plain_model_is_compiled():
    assert check(nn.Sequential(TwoFaced(torch.neg)), torch.randn(4)).module == "0"


def test_rounding_in_other_places_passes_even_where_it_tips_a_relu():
    class Activation(nn.Module):
        def forward(self, x):
            h = x.float() if torch.compiler.is_compiling() else x  # as a fused kernel may
            return (h * torch.sigmoid(h * 1.7) * 1.3 + 0.1).to(x.dtype)

    hidden = [layer for _ in range(2) for layer in (nn.Linear(48, 48), nn.ReLU())]
    compiled = unfused(nn.Sequential(nn.Linear(8, 48), Activation(), *hidden, nn.Linear(48, 1)))
    for _ in range(25):
        verdict = check(compiled, torch.randn(8, 8))
        assert verdict.ok and any(c.error != c.eager_error for c in verdict.comparisons)


def _one_element(x):
    x.view(-1)[0] += 4
    return x


@pytest.mark.parametrize(
    ("operator", "spoil", "module", "kind"),
    [
        (aten.tanh.default, lambda y: y * 1.2, "1", "output"),
        (aten.sigmoid.default, _one_element, "3", "output"),
        (aten.sigmoid.default, lambda y: y * torch.nan, "3", "output"),
        (aten.sigmoid_backward.default, lambda grad: grad * 1.1, "3", "gradient"),
        (aten.sum.dim_IntList, torch.zeros_like, "4", "gradient"),
    ],
    ids=["scaled", "one element", "nan", "backward", "bias gradients"],
)
def test_a_planted_fault_is_found_and_placed(operator, spoil, module, kind):
    verdict = check(unfused(model(), transforms=[Plant(operator, spoil)]), torch.randn(5, 8))
    assert not verdict.ok and verdict.module == module
    assert next(c.kind for c in verdict.comparisons if c.problem) == kind
    assert f"first differs from eager in {module}" in str(verdict)
    json.dumps(verdict.to_dict(), allow_nan=False)


def test_a_narrow_terminal_keeps_the_numbers_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    net = nn.Sequential()
    net.add_module("a_long_name" * 8, model())
    verdict = check(unfused(net), torch.randn(5, 8))
    assert all(f"{c.allowed:.1e}" in str(verdict) for c in verdict.comparisons)
    assert max(map(len, str(verdict).splitlines())) <= 80


def test_a_fault_in_gradients_that_float16_would_flush():
    net = model()
    plant = Plant(aten.tanh_backward.default, lambda grad: grad * 1.1)
    with torch.autocast("cpu", torch.float16):
        verdict = check(unfused(lambda x: net(x).float().sum() * 1e-7, transforms=[plant]), torch.randn(5, 8))
    assert verdict.module == "net.1"


class TwoFaced(nn.Module):
    def __init__(self, compiled):
        super().__init__()
        self.compiled = compiled

    def forward(self, x):
        return self.compiled(x) if torch.compiler.is_compiling() else x


def test_a_wrong_dtype(jit):
    verdict = check(jit(nn.Sequential(nn.Linear(4, 4), TwoFaced(lambda x: x.float()), nn.ReLU())), torch.randn(4))
    assert verdict.module == "1" and "fp32[4] on cpu, but eager has bf16[4]" in verdict.comparisons[0].problem


def test_a_lost_gradient_in_a_compiled_part():
    part = unfused(nn.Sequential(nn.Linear(4, 4), TwoFaced(lambda x: x.detach()), nn.Linear(4, 4)))
    verdict = check(nn.Sequential(part), torch.randn(4))
    assert [c.name for c in verdict.comparisons if c.problem] == ["0.0.bias", "0.0.weight"]


def test_without_autocast_a_small_fault_shows():
    with torch.autocast("cpu", enabled=False):
        assert check(unfused(model()), torch.randn(5, 8)).ok
        faulty = unfused(model(), transforms=[Plant(aten.tanh.default, lambda y: y * 1.001)])
        assert check(faulty, torch.randn(5, 8)).module == "1"


class Stateful(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))
        self.steps, self.reentrant = 0, reentrant

    def forward(self, x, scratch, log):
        self.steps += 1
        h = nn.functional.dropout(self.norm(self.first(x)))
        self.total = self.total + h.detach().sum(0)
        scratch += 1
        log.append(1)
        return checkpoint(self.last, h * scratch, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("report", [check, find_overflow])
def test_everything_stays_as_it_was(report, reentrant):
    net, source, scratch, log = Stateful(reentrant), torch.randn(6, 4, requires_grad=True), torch.ones(4), []
    x = source.exp()
    net.first.weight.grad = grad = torch.ones(4, 4)
    before = copy.deepcopy((net.state_dict(), torch.get_rng_state(), random.getstate()))
    assert report(unfused(net), x, scratch, log=log).ok
    assert_same((net.state_dict(), torch.get_rng_state(), random.getstate()), before, tolerance=0)
    assert (net.steps, log, scratch.tolist()) == (0, [], [1] * 4)
    assert net.first.weight.grad is grad and grad.eq(1).all() and net.last.weight.grad is None and source.grad is None
    x.sum().backward()  # the caller's graph is still whole


@pytest.mark.parametrize("report", [check, find_overflow])
def test_each_kind_of_container_stays_as_it_was(report):
    class Counting(nn.Linear):
        def forward(self, x):
            self.counts["calls"] += 1
            self.recent.append(1)
            self.seen.add(len(self.seen))
            return super().forward(x)

    net = Counting(4, 4)
    net.counts, net.recent, net.seen = collections.Counter(calls=1), collections.deque([0], maxlen=2), {0}
    assert report(unfused(net), torch.ones(4)).ok
    assert (net.counts, list(net.recent), net.seen) == ({"calls": 1}, [0], {0})


@pytest.mark.parametrize("report", [check, find_overflow])
def test_a_lazy_module_must_have_been_called(report):
    net, x = nn.Sequential(nn.LazyLinear(2)), torch.ones(4)
    with pytest.raises(ValueError, match="LazyLinear at 0 is still lazy"):
        report(unfused(net), x)
    net(x)
    assert report(unfused(net), x).ok


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    compiled = unfused(model(), policy={"2": torch.float32})
    with mode():
        verdict = check(compiled, torch.randn(5, 8))
    assert verdict.ok and [c.kind for c in verdict.comparisons] == ["output"]


def test_autocast_reaches_inside_a_composite_op_under_inference_mode():
    with torch.inference_mode():
        verdict = check(unfused(lambda x: torch.einsum("ab,cb->ac", x, x)), torch.randn(5, 8))
    assert verdict.ok and verdict.comparisons[0].dtype is torch.bfloat16


@pytest.mark.parametrize("report", [check, find_overflow])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_statistics_stay_as_they_were_under_inference_mode(report, kind):
    norm = kind(3, track_running_stats=True)
    before = copy.deepcopy(norm.state_dict())
    with torch.inference_mode():
        assert report(unfused(norm), torch.randn(2, 3, 4)).ok
    assert_same(norm.state_dict(), before)


@pytest.mark.parametrize("report", [check, find_overflow])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(report):
    project = nn.Linear(16, 16).requires_grad_(False)
    attend = unfused(lambda x: flex_attention(project(x), project(x), project(x)))
    assert report(attend, torch.randn(1, 2, 8, 16)).ok


@may_fall_back
def test_an_array_among_the_results_is_compared():
    net = model()
    spoilt = unfused(lambda x: net(x).float().detach().numpy(), transforms=[Plant(aten.addmm.default, torch.neg)])
    assert not check(spoilt, torch.randn(5, 8)).ok


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.state = nn.Linear(8, 8), nn.BatchNorm1d(8), torch.zeros(8)

    def forward(self, x):
        self.state = self.norm(self.cell(x + self.state)).tanh()
        return self.state


@pytest.mark.parametrize("report", [check, find_overflow])
def test_the_callers_backward_may_come_after_a_report(report):
    def scenario(jit):
        net, gain, x = Recurrent(), torch.ones(8, requires_grad=True), torch.randn(5, 8)
        y = net(x * gain * gain)
        assert jit is eager or report(jit(net), x).ok
        return gradients(y, gain, *net.parameters())

    assert_like_eager(scenario)


class Rebinding(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data * 0.5
        return super().forward(x)


@may_fall_back
@pytest.mark.parametrize("report", [check, find_overflow])
def test_tensors_that_are_rebound_or_resized_stay_as_they_were(report):
    net = nn.Sequential(Rebinding(8, 4), PerChannelMinMaxObserver(ch_axis=1))
    before = copy.deepcopy(net.state_dict())
    assert report(unfused(net), torch.randn(5, 8)).ok
    assert_same(net.state_dict(), before)
