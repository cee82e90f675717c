"""Convolutional networks."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.backends import partitioned
from tests.helpers import ROUNDED, assert_like_eager, assert_same, gradients
from thunder_amp._cpu import convolving, isa, kernels, large_batch
from thunder_amp._cpu.windows import Windows
from thunder_amp._torch import onednn


@pytest.fixture(autouse=True)
def packed_calls(monkeypatch):
    """A CPU without bfloat16 instructions cannot pack that dtype, so there oneDNN gets the same values in float32."""
    dtype = torch.bfloat16 if kernels.has_native_products(torch.bfloat16) else torch.float32
    pack, convolve, calls = onednn.pack_filters, onednn.convolution, []

    def convolution(x, packed, bias, geometry):
        calls.append(geometry)
        return convolve(x.to(dtype), packed, bias if bias is None else bias.to(dtype), geometry).to(x.dtype)

    monkeypatch.setattr(kernels, "has_native_products", lambda dtype: True)
    monkeypatch.setattr(onednn, "pack_filters", lambda weight, **more: pack(weight.to(dtype), **more))
    monkeypatch.setattr(onednn, "convolution", convolution)
    return calls


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.mix, self.depthwise = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
        self.up, self.single = nn.ConvTranspose2d(16, 4, 2, stride=2), nn.Conv2d(4, 1, 1)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        x = F.max_pool2d(F.silu(self.norm(self.stem(x)), inplace=True), 3, 2, 1)
        y = self.depthwise(self.mix(x))
        y += x
        features = self.up(torch.cat([y.tanh(), x], 1))
        return features, self.single(features), y.flatten(1).sin(), y.mean((2, 3), keepdim=True)


def run(made, training, layout, sizes):
    def scenario(jit):
        model, seen = Net().train(training), []
        made.append(jit(model))
        for size in sizes:
            x = torch.randn(2, 3, size, 10).contiguous(memory_format=layout).requires_grad_(training)
            with torch.set_grad_enabled(training), torch.autocast("cpu"):
                results = made[-1](x)
            grads = gradients(results, x, *model.parameters()) if training else []
            # Given channels-last images, eager's own strides for a filter's dimensions of size 1 are by chance.
            laid_out = [y if layout is torch.contiguous_format else y.squeeze() for y in (results[0], *grads)]
            seen.append((results, grads, [y.stride() for y in laid_out], model.norm.running_var.clone()))
            if size == 14:
                model.stem.weight.data.neg_()
        return seen

    return scenario


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_results_gradients_and_strides_are_eagers(training, layout, packed_calls):
    made = []
    assert_like_eager(run(made, training, layout, (12, 12, 14, 16)), partitioned, ROUNDED)
    assert "convolution_as_product" in str(thunder.last_traces(made[-1])[-1])
    assert bool(packed_calls) != training


def test_images_stay_channels_last_between_convolutions():
    model = partitioned(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3)))
    with torch.autocast("cpu"):
        model(torch.randn(2, 3, 9, 9))
    (trace,) = [trace for trace in thunder.last_traces(model) if "Channels last" in str(trace.get_provenance())]
    assert [op.sym.name for op in trace.ops].count("clone") == 2  # on the way in, and on the way out


@pytest.mark.slow
def test_batch_norm_its_activation_and_pooling_are_one_kernel():
    made = []
    assert_like_eager(run(made, False, torch.contiguous_format, (12, 12)), thunder_amp.jit, 2**-6)
    regions = [" ".join(x.sym.name for x in op.subsymbols) for op in thunder.last_traces(made[-1])[-1].ops]
    assert any("batch_norm" in names and "silu" in names and "max_pool" in names for names in regions)


def test_an_image_that_is_pooled_to_one_pixel_has_eagers_strides():
    def scenario(jit):
        first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)
        spread = jit(lambda x: F.dropout(F.interpolate(second(F.avg_pool2d(first(x), 6)), size=5)))
        with torch.autocast("cpu"):
            y = spread(torch.randn(2, 3, 8, 8))
        return y, y.stride()

    assert_like_eager(scenario, partitioned, ROUNDED)


@pytest.mark.parametrize("width, padding", [(1, 1), (3, 0)])
def test_an_image_or_a_result_of_one_column(width, padding):
    def scenario(jit):
        layer = nn.Conv2d(40, 80, 3, stride=(1, 2), padding=(1, padding), groups=40)
        with torch.autocast("cpu"):
            y = jit(layer)(torch.randn(2, 40, 16, width))
        return y, gradients(y, layer.weight)

    assert_like_eager(scenario, partitioned, ROUNDED)


@pytest.mark.parametrize(
    "make, width",
    [
        (lambda: nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8), 49),
        (lambda: nn.ConvTranspose2d(8, 33, 2, dilation=(2, 1)), 49),
        (lambda: nn.Conv2d(8, 8, 3, stride=(1, 4), padding=(0, 2), groups=4), 3),
    ],
    ids=["dilated", "transposed", "narrow"],
)
def test_filter_gradients_that_onednn_gets_wrong_with_channels_last(make, width):
    def scenario(jit):
        layer = make()
        with torch.autocast("cpu"):
            y = jit(layer)(torch.randn(2, 8, 9, width))
        return y, gradients(y, layer.weight)

    assert_like_eager(scenario, partitioned, ROUNDED)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("setting", ["stride", "padding", "dilation"])
def test_a_setting_that_changes_from_call_to_call(setting, training):
    def scenario(jit):
        first, second, seen = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), []
        fn = jit(lambda x, size: F.conv2d(F.pad(first(x), (1, 1, 1, 1)), second.weight, **{setting: size}))
        for size in (2, 3, 4, 4, 1):
            with torch.set_grad_enabled(training), torch.autocast("cpu"):
                y = fn(torch.randn(2, 3, 16, 16), size)
            seen.append((y, gradients(y, first.weight, second.weight) if training else []))
        return seen

    assert_like_eager(scenario, partitioned, ROUNDED)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = (
            nn.Conv2d(90, 70, 1, stride=(2, 1)),
            nn.Conv2d(70, 150, 1),
            nn.Conv2d(90, 150, 1, (2, 1), bias=False),
        )
        self.narrow, self.widen, self.shortcut = (
            nn.Sequential(x, nn.BatchNorm2d(x.out_channels)) for x in convolutions
        )
        for name, x in self.state_dict().items():
            if name.split(".")[1] == "1" and x.is_floating_point():
                x.uniform_(0.5 if "var" in name else -1, 1)

    def forward(self, x):
        y = self.widen(F.hardtanh_(self.narrow(x), -0.3, 0.6))
        y += self.shortcut(x)
        return y.relu()


def test_a_1_by_1_convolution_does_the_norm_the_sum_and_the_clamp_that_follow():
    made = []

    def scenario(jit):
        model, seen = Bottleneck().eval(), []
        made.append(jit(model))
        for height in (41, 43, 5):  # the last is too small for our kernel
            x = torch.randn(2, 90, height, 19)
            x[1, 0, 2, 3] = torch.nan
            with torch.no_grad(), torch.autocast("cpu"):
                y = made[-1](x)
            seen.append((y.isnan(), y.nan_to_num(), y.stride()))
            model.widen[1].running_mean.add_(0.25)
        return seen

    assert_like_eager(scenario, partitioned, 2**-7)
    count = str(thunder.last_traces(made[-1])[-1]).count("= convolution_and_norm(")
    assert count == (3 if isa.HAS_OWN_KERNELS else 0)


@pytest.mark.parametrize(
    "batch, inputs, outputs, taps, padding, stride, dilation",
    [
        (3, 35, 67, (3, 3), (1, 1), (1, 1), (1, 1)),
        (9, 3, 70, (7, 7), (3, 3), (2, 2), (1, 1)),
        (2, 130, 66, (3, 5), (0, 6), (1, 1), (2, 3)),
        (2, 70, 130, (2, 1), (3, 1), (1, 1), (1, 1)),  # more padding than the filter spans
        (8, 90, 150, (1, 1), (0, 0), (2, 3), (1, 1)),
        (3, 61, 33, (3, 3), (1, 1), (1, 1), (1, 1)),  # few rows in the filters' gradient
        (3, 32, 64, (3, 3), (1, 1), (1, 1), (1, 1)),  # the windows are read where they lie
        (3, 150, 66, (5, 7), (2, 1), (2, 1), (1, 2)),  # and their sum is cut inside a tap
        (5, 64, 40, (1, 1), (0, 0), (1, 1), (1, 1)),
        (1, 4, 5, (3, 2), (4, 1), (1, 1), (1, 2)),  # too small for our kernel
    ],
)
def test_convolutions_as_products(monkeypatch, instructions, batch, inputs, outputs, taps, padding, stride, dilation):
    """Sums of small whole numbers are exact in any order."""
    if not onednn.multiplies(torch.bfloat16):  # torch would sum the gradients that are left to it in bfloat16
        torchs = convolving._torchs_gradient

        def in_float32(index, grad, x, weight, geometry):
            return torchs(index, grad.float(), x.float(), weight.float(), geometry).bfloat16()

        monkeypatch.setattr(convolving, "_torchs_gradient", in_float32)

    def whole(*shape):
        return torch.randint(-3, 4, shape).float()

    def low(image):
        return image.detach().bfloat16().contiguous(memory_format=torch.channels_last)

    leaves = [x.requires_grad_() for x in (whole(batch, inputs, 19, 23), whole(outputs, inputs, *taps), whole(outputs))]
    expected = torch.conv2d(*leaves, stride, padding, dilation)
    grad, geometry = whole(*expected.shape), (padding, stride, dilation, 1)
    x, weight, bias = low(leaves[0]), *(leaf.detach().bfloat16() for leaf in leaves[1:])
    x_grad, weight_grad = (x.bfloat16() for x in torch.autograd.grad(expected, leaves[:2], grad))
    for filters in (weight, weight, low(weight), low(weight)):
        assert torch.equal(convolving.convolution_as_product(x, filters, bias, geometry), expected.bfloat16())
        assert torch.equal(convolving.image_gradient(low(grad), x, filters, geometry), x_grad)
    for dtype in (torch.bfloat16, torch.float32) * 2:
        result = convolving.filter_gradient(low(grad), x, weight.shape, geometry, dtype)
        assert result.dtype is dtype and torch.equal(result, weight_grad.to(dtype))


@pytest.mark.parametrize("inputs, outputs, threads", [(64, 64, 1), (3, 96, 1), (32, 32, 4)])
def test_a_backward_writes_out_no_windows(monkeypatch, instructions, inputs, outputs, threads):
    """They are as many times the image as the filter has taps. The forwards of all these suit our kernel."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(Windows, "copied", lambda self: pytest.fail(f"wrote out {self.shape}"))
    x, grad = (torch.randn(4, 24, 24, channels).permute(0, 3, 1, 2).bfloat16() for channels in (inputs, outputs))
    weight, geometry = torch.randn(outputs, inputs, 3, 3).bfloat16(), ((1, 1), (1, 1), (1, 1), 1)
    results = [
        convolving.image_gradient(grad, x, weight, geometry),
        convolving.filter_gradient(grad, x, weight.shape, geometry, weight.dtype),
    ]
    leaves = [leaf.float().requires_grad_() for leaf in (x, weight)]
    expected = torch.autograd.grad(torch.conv2d(*leaves, padding=1), leaves, grad.float())
    assert_same([result.float() for result in results], list(expected), ROUNDED)
    assert all(result.is_contiguous(memory_format=torch.channels_last) for result in results)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_large_filters_are_products(monkeypatch, training):
    monkeypatch.setattr(kernels, "has_native_products", onednn.multiplies)
    made = []

    def scenario(jit):
        model, seen = nn.Sequential(nn.Conv2d(32, 48, 3, padding=1), nn.Tanh(), nn.Conv2d(48, 64, 3)), []
        made.append(jit(model))
        for size in (20, 20, 21, 5):
            with torch.set_grad_enabled(training), torch.autocast("cpu"):
                y = made[-1](torch.randn(2, 32, size, 20))
            grads = gradients(y, *model.parameters()) if training else []
            seen.append((y, grads, [x.stride() for x in (y, *grads)]))
        return seen

    assert_like_eager(scenario, partitioned, 2**-7)
    assert str(thunder.last_traces(made[-1])[-1]).count("= convolution_as_product(") == (
        2 if isa.HAS_OWN_KERNELS else 0
    )


@pytest.mark.parametrize("bounds", [(0.0, torch.inf), (-0.3, 6.1), large_batch.UNBOUNDED])
def test_what_follows_a_product_is_rounded_step_by_step(instructions, bounds):
    a, b = torch.randint(-9, 10, (301, 200)).bfloat16(), torch.randint(-9, 10, (200, 75)).bfloat16()
    statistics = torch.randn(75), torch.randn(75), torch.randn(75), torch.rand(75)
    finish = large_batch.Finish(*statistics, 100 * torch.randn(301, 75).bfloat16(), 1e-5, bounds)
    expected = F.batch_norm((a.float() @ b.float()).bfloat16(), *statistics[2:], *statistics[:2]) + finish.residual
    result = torch.empty_like(expected)
    large_batch.Product(result, a, b, finish=finish).run()
    assert (result != expected.clamp(*bounds)).float().mean() < 0.001  # a last bit of float32 may tip a rounding


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "amounts, value, folds",
    [
        ((0, 0, 0, 0), 0.0, True),
        ((1, 1, 2, 2), 0.0, True),
        ((4, 4), 0.0, True),
        ((0, 1, 0, 1), 0.0, False),
        ((1, 1, 1, 1), 0.5, False),
        ((-1, -1, -1, -1), 0.0, False),
        ((0, 0, 0, 0, 1, -1), 0.0, False),
    ],
)
def test_padding_between_convolutions(amounts, value, folds, training, layout):
    made = []

    def scenario(jit):
        first, second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, stride=(2, 1), padding=(1, 0), groups=8)
        made.append(jit(lambda x: second(F.pad(first(x), amounts, value=value))))
        with torch.set_grad_enabled(training), torch.autocast("cpu"):
            y = made[-1](torch.randn(2, 3, 9, 10).contiguous(memory_format=layout))
        return y, y.stride(), gradients(y, first.weight, second.weight) if training else []

    assert_like_eager(scenario, partitioned, ROUNDED)
    trace = str(thunder.last_traces(made[-1])[-1])
    assert ("constant_pad_nd" not in trace) == (folds and not training)
    assert trace.count("torch.contiguous_format") <= 1  # on the way out


def test_an_image_that_is_written_after_it_was_padded():
    def scenario(jit):
        first, second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)

        def fn(x):
            y = first(x)
            padded = F.pad(y, (1, 1, 1, 1))
            y[:, :2] = 5.0
            return second(padded), y

        with torch.no_grad(), torch.autocast("cpu"):
            return jit(fn)(torch.randn(2, 3, 9, 10))

    assert_like_eager(scenario, partitioned, ROUNDED)


def test_an_op_that_ignores_the_layout_of_its_image():
    def scenario(jit):
        first, second, x = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), torch.randn(2, 3, 9, 10)
        with torch.autocast("cpu"):
            y = jit(lambda x: second(first(x).masked_fill(x[:, :1, 2:, 2:] > 0, 1.0)))(x)
        return y, y.stride(), gradients(y, first.weight)

    assert_like_eager(scenario, partitioned, ROUNDED)
