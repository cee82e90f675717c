"""The reports on a model whose parameters are 16-bit, with no autocast region."""

import torch
from torch import nn

import thunder_amp
from tests.helpers import unfused


class Gated(nn.Linear):
    def forward(self, x):
        return nn.functional.layer_norm(super().forward(x).square(), (4,))


def test_find_overflow_names_the_module_and_a_policy_with_its_region():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), Gated(4, 4), nn.Linear(4, 2)).half(), torch.randn(3, 4).half()
    with torch.no_grad():
        model[1].weight.mul_(1e4)
    report = thunder_amp.find_overflow(model, x)
    assert (report.cause, report.module, report.region) == ("overflow", "1", ("cpu", torch.float16))
    assert "inside torch.autocast('cpu', torch.float16)" in str(report)
    assert not model(x).isfinite().all()
    with torch.autocast(*report.region):
        assert unfused(model, policy=report.policy)(x).isfinite().all()


def test_check_measures_statistics_against_float32_ones_and_leaves_them_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).bfloat16()
    verdict = thunder_amp.check(unfused(model), torch.randn(8, 4).bfloat16() * 5)
    (variance,) = [comparison for comparison in verdict.comparisons if comparison.name == "1.running_var"]
    assert verdict.ok and 0 < variance.eager_error < 0.01
    assert model[1].running_var.dtype is torch.bfloat16 and model[1].running_var.eq(1).all()
