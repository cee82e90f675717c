"""The autocast transform, on captured traces."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.passes.support import captured, names
from thunder_amp._state import AutocastState
from thunder_amp._transforms.autocast import emit_casts
from thunder_amp._transforms.simplifying import simplify

CAST = "convert_element_type"


@pytest.fixture
def linear():
    with torch.autocast("cpu", torch.bfloat16):
        return captured(lambda x, w: F.linear(x, w), torch.ones(2, 3), torch.ones(4, 3))


def under(trace, state):
    """The same answers from torch, with another state on record."""

    def restated(op):
        return op.from_bsym(site=replace(op.site, autocast=state), subsymbols=list(map(restated, op.subsymbols)))

    return trace.derive("", map(restated, trace.ops))


def reasons(trace):
    return [op.reason for op in emit_casts(trace).ops if op.is_cast]


def test_the_casts_exist_only_after_the_transform(linear):
    assert CAST not in str(linear)
    with pytest.raises(AssertionError, match="has not run"):
        simplify(linear, None)
    assert names(emit_casts(linear)) == [CAST, CAST, "linear"]


@pytest.mark.parametrize(
    "dtype, cache_enabled, may_be_cached",
    [(torch.bfloat16, True, True), (torch.bfloat16, False, False), (torch.float16, True, False)],
)
def test_the_dtype_and_the_flag_say_what_may_be_cached(linear, dtype, cache_enabled, may_be_cached):
    state = AutocastState((("cpu", True, dtype),), cache_enabled)
    assert [reason.may_be_cached for reason in reasons(under(linear, state))] == [may_be_cached] * 2


def test_a_tensor_on_another_device_is_not_autocasts(linear):
    state = AutocastState((("cpu", False, torch.bfloat16), ("cuda", True, torch.bfloat16)), True)
    assert reasons(under(linear, state)) == [None, None]


def test_each_call_has_its_own_state():
    def nested(x, w):
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            inner = x @ w
        return inner, x @ w, F.mse_loss(inner, inner), x.bfloat16()

    with torch.autocast("cpu", torch.bfloat16):
        trace = captured(nested, torch.ones(2, 2), torch.ones(2, 2))
    assert [(reason.text.removeprefix("cpu autocast runs "), reason.may_be_cached) for reason in reasons(trace)] == [
        *[("matmul in float16", False)] * 2,
        *[("matmul in bfloat16", True)] * 2,
        *[("mse_loss in float32", False)] * 2,
    ]
