"""Every op that Inductor fuses gives eager's result, element by element, at tiny, huge and special values."""

import contextlib
import re

import pytest
import thunder
import torch

import thunder_amp
from tests.helpers import regions
from tests.operators.sweep import Operands, aten, pointwise_calls, wrong_elements
from thunder_amp.executors.inductor._support import POINTWISE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*could not compile")]

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Differences, whose errors in eager too are on the scale of their terms. GELU is worked out from 1 + erf(x).
SLACK = {
    r"aten.(add|sub|rsub).*alpha=0.3": "a.abs()",
    r"aten.gelu\.": "a.abs().clamp(max=6)",
    r"aten.gelu_backward": "a.abs().clamp(max=1e307) * b.abs().clamp(max=6)",
}

_NORMED = "aten.native_layer_norm(a, [40], b[0], c[0], 1e-5)"
_STATISTICS = "*aten.native_layer_norm(c, [40], None, None, 1e-5)[1:]"
# Inductor's formula overflows for a gradient within a row's length of the largest float, where eager's does not.
_GRADIENT = "torch.where(a.isfinite(), a.float().clamp(-1e30).to(a.dtype), a)"
_NORMED_BACKWARD = f"aten.native_layer_norm_backward({_GRADIENT}, c, [40], {_STATISTICS}, b[0], b[1], [True] * 3)"
_RUNNING = "b[1], b[2].abs()"
_TERMS = "(a.abs() + b[1].abs()) / (b[2].abs() + 1e-5).sqrt()"
_SPECIAL_TERMS = "(c.t().abs() + a[:, 5].abs()) / (a[:, 6].abs() + 1e-5).sqrt() * b[:, 0].abs() + b[:, 1].abs()"
# Each with the scale of the terms that it adds up.
OVER_ROWS = {
    "a.sum(-1)": "a.abs().sum(-1)",
    "a.t().sum(0)": "a.abs().sum(-1)",
    "a.mean(-1)": "a.abs().mean(-1)",
    "a.amax(-1)": "0",
    "a.amin(0)": "0",
    "a.softmax(-1)": "0",
    "a.t().softmax(0)": "0",
    "a.log_softmax(-1)": "1",
    "a.tril()": "0",
    "a.triu(1)": "0",
    "aten.constant_pad_nd(a, [1, 2], 0.3)": "0",
    "aten._softmax_backward_data(a, b, -1, a.dtype)": "b.abs() * (a * b).abs().sum(-1, True)",
    "aten._log_softmax_backward_data(a, b, -1, a.dtype)": "b.exp() * a.abs().sum(-1, True)",
    f"{_NORMED}[0]": "10 * b[0].abs() + c[0].abs()",
    f"{_NORMED_BACKWARD}[0]": "a.clamp(-1e30).abs().amax(-1, True)",
    f"aten.native_batch_norm(a, b[0], c[0], {_RUNNING}, False, 0.1, 1e-5)[0]": f"({_TERMS}) * b[0].abs() + c[0].abs()",
    f"aten.native_batch_norm(a, None, None, {_RUNNING}, False, 0.1, 1e-5)[0]": _TERMS,
    "aten.native_batch_norm(c.t(), b[:, 0], b[:, 1], a[:, 5], a[:, 6].abs(), False, 0.1, 1e-5)[0]": _SPECIAL_TERMS,
    "aten.max_pool2d(a[None], [2, 2])": "0",
    "aten.max_pool2d(a[None], [3, 3], [2, 2], [1, 1], [1, 1], True)": "0",
    "aten.max_pool2d(a.view(1, 6, 4, 40).permute(0, 3, 1, 2), [3, 2], [1, 1], [1, 0], [2, 1])": "0",
    "aten._safe_softmax(a, -1)": "0",
    "aten._safe_softmax(a.t(), 0)": "0",
}


def run_fused(codes, operands, device):
    """The calls' results, and the ops that were fused. They read new tensors, which puts them all in one region."""
    scope = {"torch": torch, "aten": aten}
    source = f"""def calls(yes, a, b, c, mask):
        a, b, c = torch.where(yes, a, b), torch.where(yes, b, c), torch.where(yes, c, a)
        return [{", ".join(codes)}]"""
    exec(source, scope)
    compiled = thunder_amp.jit(scope["calls"], executors=["inductor"], fullgraph=True)
    results = [x.cpu() for x in compiled(*(x.to(device) for x in (torch.ones_like(operands.mask), *operands)))]
    fused = {op.target for region in regions(thunder.last_traces(compiled)[-1]) for op in region.subsymbols}
    return results, {operator.overloadpacket for operator in fused}


def sweep(slacks, operands, device="cpu"):
    """Compare each call that eager accepts on the CPU. Returns the ops that were fused."""
    wanted, wide, faults = {}, operands.widened(), []
    for code in slacks:
        with contextlib.suppress(RuntimeError):  # not for this dtype
            wanted[code] = operands.evaluate(code)
    assert wanted, "eager accepts none of the calls"
    results, fused = run_fused(wanted, operands, device)
    for (code, want), got in zip(wanted.items(), results, strict=True):
        slack = torch.as_tensor(wide.evaluate(slacks[code])).nan_to_num(0, 0)
        wrong = wrong_elements(got, want, wide.evaluate(code), slack)
        if "layer_norm" in code:  # whether an overflow ends as inf or as NaN depends on the order of its sums
            wrong &= got.isfinite() | want.isfinite()
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            inputs = [x[at].item() for x in operands] if want.shape == operands.a.shape else ""
            faults.append(f"{code}, {wrong.sum()} times: {got[at]}, not {want[at]}, at {at} {inputs}")
    assert not faults, "\n".join(faults)
    return fused


def pointwise(dtype):
    calls = pointwise_calls(dtype)
    return {code: next((SLACK[pattern] for pattern in SLACK if re.match(pattern, code)), "0") for code in calls}


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int32, torch.bool], ids=str)
def test_pointwise(dtype):
    casts = {f"a.to({target})": "0" for target in (*FLOATS, torch.bool)}
    fused = sweep(pointwise(dtype) | casts, Operands.pairs(dtype))
    for_integers = {op for op in POINTWISE if "bitwise" in str(op) or "shift" in str(op)}
    assert fused >= (POINTWISE - for_integers if dtype in FLOATS else {aten.bitwise_and, aten.mul, aten.eq})


def test_pointwise_without_vector_instructions():
    with torch._inductor.config.patch({"cpp.simdlen": 1}):
        operands = Operands(*(x.view(-1, 64) for x in Operands.pairs(torch.float32)))  # a kernel of its own
        sweep(pointwise(torch.float32), operands)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_over_rows(dtype):
    fused = sweep(OVER_ROWS, Operands.rows(dtype))
    assert fused >= {aten.sum, aten.amax, aten._softmax, aten._log_softmax_backward_data, aten.native_layer_norm}
    assert fused >= {aten.native_batch_norm, aten.max_pool2d, *[aten._safe_softmax] * (dtype is torch.float32)}


def test_the_comparison_judges_a_small_element_on_its_own_scale():
    x = torch.tensor([1e-9, 1.0])
    assert wrong_elements(x.exp() - 1, x.expm1(), x.double().expm1(), 0).tolist() == [True, False]
