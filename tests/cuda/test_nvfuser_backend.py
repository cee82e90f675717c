"""The nvFuser backend alone: an ATen graph goes in, and eager's values, dtypes and strides come out."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.cuda import standin
from tests.cuda.support import needs_cuda, needs_nvfuser, randn
from thunder_amp.executors.nvfuser import NvFuser, _split
from thunder_amp.executors.nvfuser._kernel import Kernel

pytestmark = [needs_cuda, needs_nvfuser]

aten = torch.ops.aten


def compiled(fn, *args, tracing_mode="fake"):
    graph = make_fx(fn, tracing_mode=tracing_mode)(*args)
    return NvFuser().compile(graph, [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")])


def assert_as_eager(region, fn, *args, **tolerance):
    torch.testing.assert_close(tuple(region(*args)), tuple(fn(*args)), check_stride=True, equal_nan=True, **tolerance)


def with_gradient(fn):
    def both(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = fn(x)
            return y.detach(), *torch.autograd.grad(y, x, y.detach())

    return both


DIFFERENTIABLE = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "sigmoid_tanh": lambda x: x.sigmoid() * x.tanh(),
    "softmax": lambda x: x.softmax(-1, dtype=torch.float32),
    "log_softmax": lambda x: x.float().log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x.float(), (16,)) * x,
    "variance": lambda x: x.float().var(-1) + x.float().mean(-1),
    "clamp_abs": lambda x: F.hardtanh(x.clamp(min=-0.5)).abs(),
    "mask": lambda x: x.masked_fill((x > 0) & (x < 1), 2.0),
    "log_sqrt": lambda x: (x.float().square() + 1).log().add(1).sqrt(),
    "rotate_half": lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1),
    "split_select": lambda x: x.split([3, 5], 1)[1][:, -2] * 2,
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=3.0),
    "permuted": lambda x: x.permute(2, 0, 1) * 2,
    "reshaped_sum": lambda x: (x.view(32, 16) * 2).float().sum(0),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name):
    torch.manual_seed(0)
    fn, x = with_gradient(DIFFERENTIABLE[name]), randn(4, 8, 16, dtype=torch.bfloat16)
    assert_as_eager(compiled(fn, x), fn, x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_ignored_rows(reduction):
    def fn(x, target):
        return with_gradient(lambda x: F.cross_entropy(x, target, reduction=reduction))(x)

    torch.manual_seed(0)
    args = randn(4, 10), torch.tensor([3, -100, 0, 9]).cuda()
    assert_as_eager(compiled(fn, *args), fn, *args)


@pytest.mark.skipif(not standin.is_active(), reason="on a GPU a failed assertion ends the process's use of CUDA")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_class_out_of_range_stops_at_an_assertion(reduction):
    def fn(x, target):
        return (F.cross_entropy(x, target, reduction=reduction),)

    x, valid = randn(2, 10), torch.tensor([-100, 9]).cuda()
    region = compiled(fn, x, valid)
    assert_as_eager(region, fn, x, valid)
    assert (warm := region.shortcut(region, [x, valid], [])) is not region
    for launch, wrong in itertools.product((region, warm), (10, -1)):
        with pytest.raises(RuntimeError, match="out of bounds"):
            launch(x, torch.tensor([3, wrong]).cuda())
    assert region.shortcut(region, [x, valid], []) is not region  # it is still one fusion


@pytest.mark.parametrize("tracing_mode", ["fake", "symbolic"])
def test_a_region_that_cannot_be_scheduled_is_split(tracing_mode, monkeypatch):
    def fn(x):
        first, second = (x * 2).bfloat16().split([6, 10], -1)
        normed = F.layer_norm(second.float().transpose(0, 1), (10,))
        return first.sin().flatten(0, 1) + 1, normed * 3, x.neg()

    sizes = []

    class OnlySmallOnes(Kernel):
        def __init__(self, graph, inputs):
            super().__init__(graph, inputs)
            self.size = len(_split._stored(graph))

        def __call__(self, *args):
            if self.size > 3:
                raise RuntimeError("no scheduler")
            sizes.append(self.size)
            return super().__call__(*args)

    monkeypatch.setattr(_split, "Kernel", OnlySmallOnes)
    region = compiled(fn, randn(4, 6, 16), tracing_mode=tracing_mode)
    for shape in ((4, 6, 16), (4, 6, 16) if tracing_mode == "fake" else (5, 3, 16)):
        assert_as_eager(region, fn, randn(*shape))
    assert len(sizes) >= 4 and max(sizes) > 1


def test_division_rounds_once():
    x = torch.arange(1.0, 129).cuda()
    assert compiled(lambda a, b: (a / b,), x, x.clone())(x, x.clone())[0].eq(1).all()


def test_nan_passes_as_in_eager():
    def fn(x):
        return (torch.stack([x.relu(), x.sign(), x.clamp(-1, 1), torch.maximum(x, -x)]),)

    x = torch.tensor([math.nan, -math.inf, 2.0, 0.0]).cuda()
    assert_as_eager(compiled(fn, x), fn, x)


def test_results_share_no_memory_with_inputs_or_each_other():
    x = randn(4, 8)
    results = compiled(lambda x: (x.clone(), (y := x * 2), y.clone()), x)(x)
    assert len({t.untyped_storage().data_ptr() for t in (x, *results)}) == 4


@pytest.mark.parametrize(
    "lay_out",
    [lambda x: x.permute(2, 0, 1), lambda x: x[:1].expand(4, 6, 16), lambda x: x[1:, :, ::2], lambda x: x[:, :1]],
    ids=["permuted", "expanded", "gaps", "size_one"],
)
def test_layouts(lay_out):
    def fn(x):
        return x.bfloat16(), x[1:].transpose(0, 1) * 2, x.sum(1)

    x = lay_out(randn(4, 6, 16))
    assert_as_eager(compiled(fn, x), fn, x)


def test_symbolic_sizes():
    def fn(x):
        return x.flatten(0, 1).bfloat16(), x.mean(1), torch.full_like(x, 3), (x[:, 1:] * 2).flatten(0, 1).sum(0)

    region = compiled(fn, randn(4, 6, 16), tracing_mode="symbolic")
    for shape in ((4, 6, 16), (5, 9, 16)):
        assert_as_eager(region, fn, randn(*shape))


def test_what_it_leaves_to_torch():
    with FakeTensorMode():
        x, number = torch.empty(4, 4, device="cuda"), torch.empty(())
        refused = [
            (aten.mm.default, (x, x), {}),
            (aten.rand_like.default, (x,), {}),
            (aten.add_.Tensor, (x, x), {}),
            (aten.mul.Tensor, (x, number), {}),
            (aten.neg.default, (number,), {}),
            (aten.neg.default, (x[:0],), {}),
            (aten._to_copy.default, (x,), {"device": torch.device("cpu")}),
            (aten._to_copy.default, (x,), {"dtype": torch.complex64}),
        ]
    assert NvFuser().supports(aten._to_copy.default, (x,), {"dtype": torch.bfloat16})
    assert [call[0] for call in refused if NvFuser().supports(*call)] == []
