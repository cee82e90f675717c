import inspect
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import thunder_amp
from tests.helpers import autocast_trace, unfused
from thunder_amp import explain

fp32, bf16 = torch.float32, torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2, bias=False)

    def forward(self, x):
        h = torch.relu(self.body(x))
        with torch.autocast("cpu", enabled=False):
            h = h.tanh()
        return self.head(h)


def explained(compiled, *args, **autocast):
    with torch.autocast("cpu", bf16, **autocast):
        compiled(*args)
    return explain(compiled)


def test_dtypes_rules_lines_and_casts(jit):
    report = explained(jit(Model(), policy={"head": fp32, torch.bmm: fp32}), torch.randn(3, 4))
    start = inspect.getsourcelines(Model.forward)[1]
    assert [(c.module, c.call, c.inputs, c.outputs, c.rule, c.override, c.line - start) for c in report.calls] == [
        ("body", "linear", (fp32,) * 3, (bf16,), "torch's policy", None, 1),
        ("", "relu", (bf16,), (bf16,), "follows its inputs", None, 1),
        ("", "tanh", (bf16,), (bf16,), "autocast is off", None, 3),
        ("head", "linear", (bf16, fp32), (fp32,), "an override", "head", 4),
    ]
    assert {call.filename for call in report.calls} == {__file__}
    assert report.totals["casts"]["forward"] == {
        "cached": {"count": 2, "bytes": (32 + 8) * 2},
        "alone": {"count": 2, "bytes": 12 * 2 + 24 * 4},
    }
    assert {cast.value for cast in report.casts if cast.how == "cached"} == {"body.weight", "body.bias"}
    assert (report.unused_keys, report.waste) == (["torch.bmm"], [])
    assert any(cast.phase == "backward" and (cast.module, cast.target) == ("body", fp32) for cast in report.casts)


def test_a_function(jit):
    model = Model()
    report = explained(jit(lambda x: model(x).sum()), torch.randn(3, 4))
    assert [call.module for call in report.calls] == ["model.body", "model", "model", "model.head", ""]


def test_compiled_parts_of_a_plain_model():
    model = nn.Sequential(nn.ReLU(), unfused(Model()))
    assert [call.module for call in explained(model, torch.randn(3, 4)).calls] == ["1.body", "1", "1", "1.head"]


def test_another_device():
    compiled = unfused(lambda x: x @ x)
    torch.set_autocast_enabled("cuda", True)
    try:
        compiled(torch.randn(2, 2))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [call.rule for call in explain(compiled).calls] == ["autocast is on for another device"]


@pytest.mark.slow
def test_a_fused_cast():
    report = explained(thunder_amp.jit(lambda x, w: x.sin() @ w), torch.randn(3, 4), nn.Parameter(torch.ones(4), False))
    assert sorted(cast.how for cast in report.casts) == ["cached", "fused"]


def test_waste():
    def fn(x, w):
        up = x.float()
        return up.t() @ w, x.float().exp() @ w

    compiled, x, w = unfused(fn), torch.randn(4, 4).bfloat16(), nn.Parameter(torch.randn(4, 4))
    waste, repeat = explained(compiled, x, w).waste
    assert "up and straight down" in waste.problem and "once more" in repeat.problem
    assert (waste.line, waste.bytes) == (fn.__code__.co_firstlineno + 1, 64)
    assert sum("cache_enabled=False" in x.problem for x in explained(compiled, x, w, cache_enabled=False).waste) == 2


def test_recompilations_and_the_sizes_of_the_last_call():
    compiled = unfused(lambda x: x @ x.T)
    compiled(torch.randn(2, 4))
    for rows in (2, 3, 7):
        report = explained(compiled, torch.randn(rows, 4))
    assert report.totals["compilations"] == 3
    assert "autocast" in report.recompilations[0] and "shape" in report.recompilations[1]
    assert all(why in str(report) for why in report.recompilations)
    assert {cast.bytes for cast in report.casts} == {7 * 4 * 2}


def test_the_trace_gives_each_casts_reason():
    compiled = unfused(Model(), policy={"head": fp32})
    explained(compiled, torch.randn(3, 4))
    lines = [line for line in str(autocast_trace(compiled)).splitlines() if "convert_element_type" in line]
    reasons = [line.rpartition("# ")[2] for line in lines]
    assert reasons == ["cpu autocast runs linear in bfloat16"] * 3 + ["the override 'head' runs linear in float32"]


def test_text_html_and_data():
    name = "<script>[bold]"
    layers = nn.Sequential()
    layers.add_module(name, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    report = explained(unfused(layers, policy={name: "half"}), torch.randn(2))
    assert name in str(report) and str(report).startswith("Sequential: 2 floating-point calls (2 in fp16)")
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;[bold]" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["calls"][0]["outputs"] == ["float16"]


@pytest.mark.parametrize("target", [Model(), unfused(Model()), 3], ids=["plain", "never called", "number"])
def test_nothing_to_explain(target):
    with pytest.raises(ValueError, match="last call"):
        explain(target)


@pytest.mark.slow
def test_importing_costs_no_plotting_library():
    code = "import sys, thunder_amp; sys.exit('matplotlib' in sys.modules or 'rich.table' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
