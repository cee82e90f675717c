"""Methods, operators, optional arguments and odd sizes; and the forms that autocast leaves alone."""

import operator

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_like_eager, gradients
from tests.operators.sample import VARIANTS, T, bf16, by_device, check, const, f16, f32, f64, indices, named, positive
from tests.operators.sample import Sample as S

A, B = T(3, 4), T(4, 5)

SPELLINGS = {
    "x @ w": S(operator.matmul, A, B),
    "x.__rmatmul__": S(lambda x, w: w.__rmatmul__(x), A, B),
    "x @= w": S(lambda x, w: operator.imatmul(x * 2, w), A, B),
    "x.mm": S(lambda x, w: x.mm(w), A, B),
    "x.addmm": S(lambda b, x, w: b.addmm(x, w, beta=2, alpha=0.5), T(5), A, B),
    "an unbound method": S(torch.Tensor.matmul, A, B),
    "torch.ops": S(lambda x, w: (torch.ops.aten.mm(x, w), torch.ops.aten.mm.default(x, w)), A, B),
    "keywords": S(F.linear, input=A, weight=T(5, 4), bias=None),
    "the same tensor twice": S(lambda x: x @ x.T, A),
    "reciprocals and powers": S(lambda x: (1 / x, x**2, 2**x, x**x, x % 3), positive(3, 4)),
    "reducing methods": S(lambda x: (x.sum(axis=1), x.prod(), x.softmax(-1), x.norm(), x.cumsum(0), x.mean()), A),
    "batched by vector": S(torch.matmul, T(2, 3, 4), T(4)),
    "broadcast batches": S(torch.matmul, T(2, 1, 3, 4), T(3, 4, 5)),
    "assignment by index": S(lambda x, w, i: operator.setitem(y := x @ w, i, 0.5) or y, A, B, indices(3, 2)),
    "a sparse result": S(lambda x, w: (x @ w).to_sparse().to_dense(), A, B),
    "a chain of policies": S(lambda x, w: torch.cat([(x @ w).prod(1), (x @ w).sum(1)]).exp(), A, B),
}

SIZES = {
    "no rows": S(F.linear, T(0, 4), T(5, 4), T(5)),
    "nothing to sum over": S(torch.mm, T(3, 0), T(0, 5)),
    "an empty batch of images": S(F.conv2d, T(0, 3, 5, 5), T(4, 3, 3, 3)),
    "empty reductions": S(lambda x: (x.sum(), x.prod(0), x.softmax(1)), T(0, 3)),
    "an empty piece": S(torch.cat, [T(0), A, T(0, 4)]),
    "scalars": S(lambda x, y: (F.mse_loss(x, y), x.prod(), x.exp(), torch.stack([x, y])), T(), T()),
    "a scalar beside a matrix": S(lambda s, x, w: s * (x @ w) + s, T(), A, B),
    "a scalar product": S(torch.matmul, T(4), T(4)),
    "a scalar bias": S(torch.addmm, T(), A, B),
    "expanded": S(lambda x, w: x.expand(3, 4) @ w, T(1, 4), B),
    "sizes of one": S(F.conv2d, T(1, 3, 1, 1), T(1, 3, 1, 1)),
}

UNTOUCHED = {
    "in place": S(lambda b, x, w: b.clone().addmm_(x, w), T(3, 5, dtype=f32), T(3, 4, dtype=f32), T(4, 5, dtype=f32)),
    "in place, pointwise": S(lambda x: x.clone().pow_(2).exp_(), A),
    "in place, into an input": S(lambda y, x: y.addcmul_(x, x), const(3, 4), const(3, 4)),
    "out=": S(lambda x, out: torch.mm(x, x.T, out=out), const(3, 4, dtype=f32), const(3, 3, dtype=f32)),
    "out= that is resized": S(lambda x: torch.mm(x, x.T, out=x.new_empty(0)) + 1, const(3, 4, dtype=f32)),
    "dtype=": S(lambda x: (x.sum(dtype=bf16), x.softmax(1, dtype=f16), x.prod(dtype=f64), x.norm(dtype=f64)), A),
    "float64": S(torch.mm, T(3, 4, dtype=f64), T(4, 5, dtype=f64)),
    "float64 beside others": S(torch.cat, [A, T(3, 4, dtype=f64)]),
    "integers": S(lambda i: (i.sum(), i.prod(), i.cumsum(0), i**2, torch.cat([i, i])), indices(5, 3)),
    "complex": S(torch.mm, T(3, 4, dtype=torch.complex64), T(4, 5, dtype=torch.complex64)),
    "an explicit rounding": S(lambda x: x.to(bf16).float() - x, T(3, 4, dtype=f32)),
}

REFUSED = {
    "float64 with float32": S(torch.mm, T(3, 4, dtype=f64), B),
    "in place with mixed dtypes": S(lambda b, x: b.addmm_(x, x.T), const(3, 3, dtype=f32), const(3, 4, dtype=bf16)),
    "out= with mixed dtypes": S(lambda x, y: torch.mm(x, x.T, out=y), const(3, 4, dtype=f32), const(3, 3, dtype=bf16)),
    "shapes that do not fit": S(torch.mm, A, A),
    "integers with floats": S(torch.mm, indices(5, 3, 4), B),
    "no such dimension": S(torch.softmax, A, 2),
    "a label out of range": S(F.cross_entropy, A, indices(3, 3, start=7)),
    "a singular matrix": S(torch.linalg.inv, T(3, 3, values=torch.zeros_like)),
    "an unused result that fails": S(lambda x: (torch.linalg.cholesky(x), x)[1], T(3, 3, values=torch.zeros_like)),
    "a write into a leaf": S(lambda x: x.mul_(2), A),
    "a write into a saved result": S(lambda x: x.exp().mul_(2), T(3, dtype=f32)),
}


@by_device
@named(SPELLINGS | SIZES | UNTOUCHED)
def test_form(sample, device):
    for variant in ("float32 in bf16", "mixed in fp16", "mixed and strided in bf16"):
        assert check(sample, VARIANTS[variant], device)


@named(REFUSED)
def test_what_eager_refuses_is_refused(sample):
    assert not check(sample, VARIANTS["float32 in bf16"], "cpu")


@by_device
def test_a_missing_derivative_matters_only_if_a_gradient_gets_there(device):
    sample, variant = S(lambda x, w: (x @ w, x @ w // 0.3), A, B), VARIANTS["float32 in bf16"]
    assert check(sample, variant, device, roots=1)
    assert not check(sample, variant, device, roots=2)


@by_device
@pytest.mark.parametrize("other", ["meta", "cpu"])
def test_a_region_affects_its_own_device_alone(device, other):
    def scenario(jit):
        x = torch.randn(3, 3).to(device).requires_grad_()
        with torch.autocast(device, cache_enabled=False):
            here, there = jit(lambda x, y: (x @ x, y @ y))(x, torch.ones(3, 3, device=other))
        return here, gradients(here, x), there.dtype, there.device

    assert_like_eager(scenario)
