"""An `except` that waits for an op to fail on the values of a tensor."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_like_eager, assert_same, may_fall_back, unfused
from thunder_amp import FallbackWarning

X = torch.arange(1.0, 4.0)


@pytest.mark.parametrize(
    ("risky", "bad", "error"),
    [
        (torch.linalg.cholesky, -torch.eye(2), torch.linalg.LinAlgError),
        (lambda x: X[x.long()], torch.eye(2) * 9, IndexError),
        (lambda x: (X[x.long()], x)[1], torch.eye(2) * 9, IndexError),
        (lambda x: F.one_hot(x.long(), 3), torch.eye(2) * 9, RuntimeError),
        (lambda x: F.one_hot(input=x.long(), num_classes=3), torch.eye(2) * 9, RuntimeError),
        (lambda x: torch.multinomial(x, 1), -torch.eye(2), RuntimeError),
        (lambda x: torch.distributions.Normal(0, x + 1, validate_args=True).entropy(), -torch.eye(2), ValueError),
    ],
)
@pytest.mark.parametrize("writes_first", [False, True])
def test_an_except_round_an_op_that_fails_on_values(risky, bad, error, writes_first):
    generator = torch.Generator()

    def fn(x, count, log):
        log.append(1)
        if writes_first:
            count += 1
        noise = torch.rand(2), torch.rand(2, generator=generator)
        try:
            return risky(x), noise
        except error:
            return x * 0, noise

    def scenario(jit):
        generator.manual_seed(1)
        compiled, count, log = jit(fn), torch.zeros(()), []
        return [compiled(x, count, log) for x in (torch.eye(2), bad, torch.eye(2))], count, log

    with pytest.warns(FallbackWarning):
        assert_like_eager(scenario)


def test_a_wide_clause_beside_a_look_up_works_after_a_write():
    def fn(index, count):
        count += 1
        with contextlib.suppress(Exception):
            return X[index]

    compiled, count = unfused(fn), torch.zeros(())
    with pytest.warns(FallbackWarning):
        assert_same([compiled(torch.tensor([i]), count) for i in (0, 9)], [X[:1], None])
    assert count == 2


@may_fall_back
def test_an_except_round_arithmetic_on_an_item():
    def fn(x):
        try:
            return x * (1 / x.sum().item())
        except ZeroDivisionError:
            return x

    assert_like_eager(lambda jit: list(map(jit(fn), (X, X * 0))))
