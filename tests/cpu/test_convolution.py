"""Convolutional networks."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

import thunder_amp
from tests.backends import partitioned
from tests.helpers import ROUNDED, assert_like_eager, gradients
from thunder_amp._cpu import kernels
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
    assert "pixelwise_convolution" in str(thunder.last_traces(made[-1])[-1])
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
