"""Printed traces can be read."""

import re

import pytest
import thunder
import torch
from torch import nn

from tests.helpers import unfused
from thunder_amp._ir.wrapping import WIDTH, wrapped


def test_a_deep_models_trace_has_short_lines_plain_ops_and_its_modules():
    model = unfused(nn.Sequential(*(nn.Linear(4, 4) for _ in range(30))))
    with torch.autocast("cpu"):
        model(torch.randn(2, 4)).sum().backward()
    forward, backward = str(thunder.last_traces(model)[-1]), str(thunder.last_backward_traces(model)[-1])
    assert "= aten.addmm(" in forward and "= aten.sum.dim_IntList(" in backward and "# In 29\n" in forward
    assert max(len(line.partition("#")[0].rstrip()) for line in f"{forward}\n{backward}".splitlines()) <= WIDTH
    prologue = str(thunder.last_prologue_traces(model)[-1])
    assert max(map(len, f"{forward}\n{backward}\n{prologue}".splitlines())) <= 2 * WIDTH  # with the comments


def test_a_prologue_has_no_addresses_and_no_double_negations():
    model = unfused(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)))
    model(torch.randn(2, 4))
    prologue = str(thunder.last_prologue_traces(model)[-1])
    assert not re.search(r"_[0-9a-f]{8}|not \(?not ", prologue)
    for text in ("if kwargs:", " is not Linear:", "LayerNorm.forward is not LayerNorm_forward:", "x == 1e-05"):
        assert text in prologue


def test_a_quoted_source_line_names_the_users_file_in_full_and_a_librarys_from_its_package():
    layer = nn.Linear(4, 4)
    users, librarys = unfused(lambda x: x.sin()), unfused(layer)
    users(torch.randn(4)), librarys(torch.randn(4))
    assert re.search(rf"  # {re.escape(__file__)}:\d+: users, librarys = ", str(thunder.last_traces(users)[-1]))
    assert re.search(r"  # torch.nn.modules.linear\.py:\d+: return F\.linear", str(thunder.last_traces(librarys)[-1]))


@pytest.mark.parametrize("item", ["1", "'a, (b  # c'", '"it\'s, "', "[1, (2, 3)]"])
def test_a_wrapped_line_means_the_same(item):
    line = f"x = ({', '.join([item] * 60)})  # a note, with a comma"
    before, after = {}, {}
    exec(line, before), exec(wrapped(line), after)
    assert after["x"] == before["x"] and wrapped(line).count("\n") > 0
