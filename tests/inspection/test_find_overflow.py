import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import unfused
from thunder_amp import Policy, find_overflow

fp32, fp16 = torch.float32, torch.float16


@pytest.fixture(autouse=True)
def _autocast():
    with torch.autocast("cpu", fp16):
        yield


def linear(gain):
    layer = nn.Linear(4, 4, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(4) * gain)
    return layer


def values():
    return torch.tensor([[1.0, 2.0, 3.0, 4.0]])


def overflowing():
    return nn.Sequential(linear(100), linear(1000), nn.LayerNorm(4), linear(1))


def test_a_forward_overflow_and_its_cure(jit):
    model = overflowing()
    report = find_overflow(jit(model), values())
    assert (report.cause, report.module, report.phase, report.op) == ("overflow", "1", "forward", "linear")
    assert (report.dtype, report.largest_input, report.largest_result) == (fp16, 1000, 400_000)
    assert report.policy == Policy({"1": fp32}) and report.tried_compiled
    assert not model(values()).isfinite().all()
    cured = jit(model, policy=report.policy)
    assert cured(values()).isfinite().all() and find_overflow(cured, values()).module is None


def test_the_policy_keeps_the_models_own_and_names_a_stack_once():
    blocks = [nn.Sequential(linear(100), linear(1000), nn.LayerNorm(4)) for _ in range(4)]
    model = nn.Sequential()
    model.blocks, model.head = nn.Sequential(*blocks), linear(1)
    report = find_overflow(unfused(model, policy={"head": fp32}), values())
    assert report.policy == Policy({"head": fp32, "blocks.*.1": fp32})


def test_a_function():
    model = overflowing()

    def loss(x):
        return model(x).square().sum()

    report = find_overflow(loss, values())
    assert (report.module, report.filename, report.line) == ("model.1", __file__, loss.__code__.co_firstlineno + 1)
    assert unfused(loss, policy=report.policy)(values()).isfinite()


def test_a_function_without_modules_gets_an_op_key():
    report = find_overflow(lambda x: (x @ x.T).softmax(0), torch.full((2, 2), 300.0))
    assert (report.module, report.policy) == ("", Policy({torch.matmul: fp32}))


class Lambda(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_an_overflow_that_later_ops_hide():
    model = nn.Sequential(linear(100), Lambda(lambda x: x * (x * x).mean().rsqrt()))
    with torch.no_grad():
        report = find_overflow(model, values())
        assert model(values()).eq(0).all() and unfused(model, policy=report.policy)(values()).gt(0).all()
    assert (report.module, report.op, report.absorbed) == ("1", "mul", True)


def test_a_backward_overflow():
    model = nn.Sequential(linear(1e-3), linear(1000), linear(1), Lambda(lambda x: x.float().sum() * 1000))
    report = find_overflow(model, values())
    assert (report.cause, report.module, report.phase) == ("overflow", "1", "backward")
    assert "3" not in report.policy and "2" not in report.policy
    unfused(model, policy=report.policy)(values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_an_overflow_in_the_gradient_of_a_models_own_loss_keeps_the_policy_small():
    class Model(nn.Sequential):
        def forward(self, x):
            return F.mse_loss(super().forward(x), x) * 1e5

    model = Model(linear(1), linear(1e-2))
    assert find_overflow(lambda x: model(x), values()).policy == Policy({"model.1": fp32})


def test_gradients_that_flush_to_zero():
    model = nn.Sequential(linear(1), linear(1e-4), Lambda(lambda x: x.float().sum() * 1e-5))
    report = find_overflow(model, values())
    assert (report.cause, report.module, report.phase, report.flushed) == (
        "underflow",
        "1",
        "backward",
        {"0.weight": 1},
    )
    assert "GradScaler" in str(report)
    unfused(model, policy=report.policy)(values()).backward()
    assert model[0].weight.grad.gt(0).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_input(bad):
    report = find_overflow(nn.Sequential(linear(1)), torch.tensor([bad, 0, 0, 0]))
    assert (report.cause, report.bad_input, report.module, report.policy) == ("input", "input", "0", None)


def test_a_bad_weight():
    report = find_overflow(nn.Sequential(linear(1), linear(math.nan)), values())
    assert (report.cause, report.bad_input, report.module) == ("input", "1.weight", "1")


@pytest.mark.parametrize(
    ("fn", "phase"),
    [(lambda x: (-x).log(), "forward"), (lambda x: (x - 1).log(), "forward"), (lambda x: (x - 1).sqrt(), "backward")],
    ids=["nan", "-inf", "gradient"],
)
def test_a_fault_that_float32_has_too(fn, phase):
    report = find_overflow(nn.Sequential(linear(1), Lambda(fn)), values())
    assert (report.cause, report.module, report.phase, report.policy) == ("float32", "1", phase, None)


def test_no_policy_is_offered_for_the_models_own_cast():
    report = find_overflow(lambda x: x.half() * 2, torch.tensor([1e5]))
    assert (report.cause, report.op, report.policy) == ("overflow", "half", None)
    assert "No policy" in str(report)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(fp32).min, -1e9])
def test_masks_are_no_fault(fill):
    layer, mask = linear(1), torch.full((3, 3), fill).triu(1)

    def attend(x):
        h = layer(x)
        logits = F.scaled_dot_product_attention(h, h, h, mask)
        return logits.sum(), logits.masked_fill(logits > 0, -math.inf), torch.empty(100).fill_(0)

    report = find_overflow(attend, torch.randn(3, 4))
    assert report.ok and report.module is None and report.policy is None


def test_a_model_that_cannot_be_traced_whole():
    model = overflowing()
    report = find_overflow(lambda x: model(x) if x.sum() > 0 else x, values())
    assert report.policy == Policy({"model.1": fp32}) and not report.tried_compiled


def test_the_plot_and_the_data(tmp_path):
    report = find_overflow(overflowing(), values())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["policy"] == {"1": "float32"}
    forward, backward = report.plot(tmp_path / "ranges.png").axes
    assert [label.get_text() for label in backward.get_xticklabels()] == ["0", "1", "2", "3"]
    assert [segment[1, 1] for segment in forward.collections[0].get_segments()][:2] == [400, 400_000]
    assert (tmp_path / "ranges.png").read_bytes().startswith(b"\x89PNG")
