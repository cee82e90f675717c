"""The choice of kernels and weight layouts for low-precision products on the CPU."""

import itertools

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.backends import partitioned
from tests.helpers import assert_like_eager, assert_same, gradients, regions
from thunder_amp._cpu import isa, kernels, large_batch, small_batch
from thunder_amp._torch import onednn
from thunder_amp.executors.inductor import _support

ONE_ROUNDING = 2**-7  # of a bfloat16 result; sums in another order may tip one


@pytest.fixture
def without_native_products(monkeypatch):
    for module in (kernels, _support):
        monkeypatch.setattr(module, "has_native_products", lambda dtype: False)


class Conv1D(nn.Module):
    """GPT-2's linear layer, whose weight is not transposed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 16), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize("rows, inner, columns", [(3, 5, 7), (70, 9, 4), (4, 300, 5), (5, 9, 90), (40, 50, 60)])
def test_widened_products_in_blocks(monkeypatch, rows, inner, columns):
    monkeypatch.setattr(kernels, "_BLOCK", 128)
    a, b, bias = (torch.randn(shape).bfloat16() for shape in [(2, rows, inner), (2, columns, inner), (columns,)])
    assert_same(kernels.widened_bmm(a, b.mT), torch.bmm(a, b.mT), ONE_ROUNDING)
    assert_same(kernels.widened_mm(a[0], b[0].T), a[0] @ b[0].T, ONE_ROUNDING)
    assert_same(kernels.widened_addmm(bias, a[0], b[0].T), torch.addmm(bias, a[0], b[0].T), ONE_ROUNDING)


def test_training_uses_widened_products(without_native_products):
    made = []

    def scenario(jit):
        layer, x = nn.Linear(64, 64, bias=False), torch.randn(16, 64).bfloat16().requires_grad_()
        made.append(jit(layer))
        with torch.autocast("cpu"):
            y = made[-1](x)
        return y, gradients(y, x, layer.weight)

    assert_like_eager(scenario, thunder_amp.jit, ONE_ROUNDING)
    assert str(thunder.last_backward_traces(made[-1])[-1]).count("= widened_mm(") == 2


def decode(made):
    def scenario(jit):
        model, seen = nn.Sequential(nn.Linear(256, 256), Conv1D(256, 256)), []
        made.append(jit(model))
        for step in range(5):
            if step == 3:
                model[1].weight.data.neg_()
            with torch.no_grad(), torch.autocast("cpu"):
                seen.append(made[-1](torch.randn(1, 256).bfloat16()))
        return seen

    return scenario


def test_single_rows_are_fused_with_their_weights_laid_out_for_it(without_native_products):
    made = []
    assert_like_eager(decode(made), thunder_amp.jit, 2 * ONE_ROUNDING)
    (region,) = regions(thunder.last_traces(made[-1])[-1])
    assert [op.sym.name for op in region.subsymbols].count("addmm") == 2
    assert region._call_ctx["Inductor0"].unfused_because is None


def test_reused_weights_are_packed(monkeypatch):
    """A CPU without bfloat16 instructions cannot pack that dtype, so there oneDNN gets the same values in float32."""
    packed_calls = []
    dtype = torch.bfloat16 if kernels.has_native_products(torch.bfloat16) else torch.float32
    reorder, linear = onednn.pack_matrix, onednn.linear

    def multiply(x, weight, bias):
        packed_calls.append(1)
        return linear(x.to(dtype), weight, bias.to(dtype)).bfloat16()

    monkeypatch.setattr(kernels, "has_native_products", lambda dtype: True)
    monkeypatch.setattr(isa, "WIDENS", False)
    monkeypatch.setattr(small_batch, "suits", lambda batch, weight: False)
    monkeypatch.setattr(onednn, "pack_matrix", lambda weight: reorder(weight.to(dtype)))
    monkeypatch.setattr(onednn, "linear", multiply)
    assert_like_eager(decode([]), thunder_amp.jit, 2 * ONE_ROUNDING)
    assert len(packed_calls) == 7  # of 10: not at a copy's first use


@pytest.mark.parametrize("rows, bias", [(1, True), (7, False), (33, True), (64, True)])
def test_small_batches_take_their_casts_into_the_products(instructions, rows, bias):
    made = []

    def scenario(jit):
        model, seen = nn.Sequential(nn.Linear(250, 270, bias=bias), nn.Linear(270, 261, bias=bias)), []
        made.append(jit(model))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for count in (rows, rows, rows, rows, 5, 5, 5, 70):
            with torch.autocast("cpu"):
                y = made[-1](torch.randn(count, 250))
            seen.append((y, gradients(y, *model.parameters())))
            for weight in model.parameters():
                weight.grad = torch.randn_like(weight)
            optimizer.step()
            optimizer.zero_grad()
        assert all(torch.equal(grad, grad.bfloat16().float()) for _, grads in seen for grad in grads)
        return seen

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)
    traces = f"{thunder.last_traces(made[-1])[-1]}{thunder.last_backward_traces(made[-1])[-1]}"
    assert ("casting_linear" in traces and "widened_weight_gradient" in traces) == isa.HAS_OWN_KERNELS


@pytest.mark.parametrize("inputs", [250, 251])
def test_inference_with_any_number_of_rows_shares_one_copy_of_each_weight(inputs):
    def scenario(jit):
        thunder_amp.clear_cache()
        model, bias = nn.Sequential(nn.Linear(inputs, 270, bias=False), Conv1D(270, 261)), torch.randn(270, 2)
        strided = jit(lambda x: nn.functional.linear(x, model[0].weight, bias.bfloat16()[:, 0]))
        compiled, batches = jit(model), [torch.randn(rows, inputs) for rows in (1, 2, 3, 4, 7, 17, 64, 65, 300, 1)]
        with torch.no_grad(), torch.autocast("cpu"):
            results = [(compiled(x), strided(x)) for x in batches]
        # Without the instructions, a generated loop wants one of the two weights in both layouts.
        assert thunder_amp.cache_info().entries <= (3 if kernels.has_native_products(torch.bfloat16) else 4)
        return results

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)


@pytest.mark.parametrize("rows", range(1, 10))
def test_a_line_that_decodes_checks_each_call(instructions, rows):
    """Sums of small whole numbers are exact in any order."""

    def whole(*shape):
        return torch.randint(-3, 4, shape).bfloat16()

    line = small_batch.CachedLinear(transposed=True)
    for inputs, outputs in [(70, 131), (70, 131), (2, 1), (64, 37), (33, 37)]:
        weight, bias, x = whole(outputs, inputs), whole(outputs), whole(rows, inputs)
        for batch in (x, x + 1, whole(rows, 2 * inputs)[:, ::2], torch._neg_view(x), x):
            assert torch.equal(line(batch, weight, bias), (batch.float() @ weight.float().T + bias).bfloat16())


def test_a_tall_transposed_product_in_blocks():
    a, b = torch.randn(9, 2 * kernels.TALL_BLOCK + 5).bfloat16().t(), torch.randn(9, 20).bfloat16()
    assert_same(kernels.tall_mm(a, b), a @ b, ONE_ROUNDING)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "rows, inner, columns",
    [(65, 1001, 145), (1201, 70, 53), (107, 4099, 450), (200, 1, 21000), (1100, 515, 390), (37, 3001, 70)],
)
def test_large_products_of_factors_that_lie_either_way(instructions, rows, inner, columns, threads):
    """Sums of small whole numbers are exact in any order. NaN lies round each factor."""

    def factor(height, width, by_columns):
        if by_columns:
            return factor(width, height, False).t()
        inside = torch.full((height + 2, width + 3), torch.nan, dtype=torch.bfloat16)[1:-1, 1:-2]
        return inside.copy_(torch.randint(-3, 4, (height, width)))

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert large_batch.suits(rows, inner, columns, torch.bfloat16) == isa.HAS_OWN_KERNELS
        for a_by_columns, b_by_columns in itertools.product([False, True], repeat=2):
            a, b = factor(rows, inner, a_by_columns), factor(inner, columns, b_by_columns)
            dtype = torch.float32 if b_by_columns else torch.bfloat16
            bias, room = factor(1, columns, False)[0], torch.full((rows + 2, columns), 7.0, dtype=dtype)
            expected = torch.addmm(bias.float(), a.float(), b.float()).bfloat16()
            if isa.HAS_OWN_KERNELS or rows == 65:  # torch's own loops are very slow
                large_batch.Product(room[1:-1], a, b, bias).run()
                assert torch.equal(room[1:-1], expected.to(dtype))
                assert (room[[0, -1]] == 7).all()
    finally:
        torch.set_num_threads(before)


def test_our_product_rounds_ties_to_even_and_keeps_special_values(instructions):
    """Each result is the sum of two numbers."""
    first = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    first = first[~(first.abs() < 2**-100)]  # the bfloat16 instructions take subnormal numbers for zero
    a = torch.stack([first, first / 256], 1)
    b = torch.stack([torch.ones(64), torch.arange(-32, 32) / 16]).bfloat16()
    result = large_batch.large_mm(a, b, None)
    expected = (a[:, :1].double() * b[0].double() + a[:, 1:].double() * b[1].double()).bfloat16()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_product_like_an_earlier_one_checks_its_operands(instructions, monkeypatch):
    def whole(*shape):
        return torch.randint(-3, 4, shape).bfloat16()

    a, b, bias = whole(201, 300), whole(300, 99), whole(99)
    square, gapped = whole(200, 200), whole(300, 198)[:, ::2]
    calls = [(a, b, bias), (a + 1, b - 1, -bias), (a, b, None), (torch._neg_view(a), b, None), (a, gapped, None)]
    calls += [(a, b, whole(198)[::2]), (a, b.t().contiguous().t(), bias), (square, square, None)]
    for left, right, summand in (*calls, *calls):
        expected = left.float() @ right.float() + (0 if summand is None else summand)
        assert torch.equal(large_batch.large_mm(left, right, summand), expected.bfloat16())
    assert torch.equal(large_batch.large_mm(a.float(), b.float(), bias.float()), a.float() @ b.float() + bias)
    if isa.HAS_OWN_KERNELS:
        large_batch.large_mm(a, b, bias)
        monkeypatch.setattr(large_batch.Product, "run", lambda self: pytest.fail("arranged again"))
        assert torch.equal(large_batch.large_mm(-a, b, bias), (bias - a.float() @ b.float()).bfloat16())


def test_large_batches_train_with_our_product(instructions):
    made = []

    def scenario(jit):
        model, seen = nn.Sequential(nn.Linear(250, 270), Conv1D(270, 261)), []
        made.append(jit(model))
        for rows in (130, 131, 3):
            x = torch.randn(rows, 250, requires_grad=True)
            with torch.autocast("cpu"):
                y = made[-1](x)
            seen.append((y, gradients(y, x, *model.parameters())))
        return seen

    assert_like_eager(scenario, partitioned, ONE_ROUNDING)
    count = str(thunder.last_backward_traces(made[-1])[-1]).count("= large_mm")
    assert count == (4 if isa.HAS_OWN_KERNELS else 0)


def test_explain_counts_a_cast_inside_a_product_as_fused(instructions):
    model = partitioned(nn.Linear(250, 270, bias=False))
    with torch.autocast("cpu"):
        model(torch.randn(130, 250)).sum().backward()
    fates = [cast.how for cast in thunder_amp.explain(model).casts if cast.phase == "backward"]
    assert fates == ["fused" if isa.HAS_OWN_KERNELS else "alone"]
