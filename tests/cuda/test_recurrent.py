"""Recurrent layers where cuDNN is on, as it is on a GPU: their weights are views of one buffer that it reads."""

import warnings

import pytest
import thunder
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests.cuda.support import needs_cuda, randn
from tests.helpers import ROUNDED, assert_like_eager, gradients, unfused

pytestmark = [needs_cuda, pytest.mark.usefixtures("with_cudnn")]

LAYERS = {
    "lstm": lambda: nn.LSTM(8, 8, num_layers=2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(8, 12, proj_size=8),
    "gru": lambda: nn.GRU(8, 8, bias=False),
    "rnn": lambda: nn.RNN(8, 8, nonlinearity="relu"),
}


def steps(fn, model, make_input, dtype):
    """Two steps of training with an update between them, inference, and the warnings about cuDNN's buffer."""
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                y = fn(make_input())
            results.append((y, gradients(y, *model.parameters())))
            for parameter in model.parameters():
                parameter.data.mul_(1.5)
        with torch.no_grad(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            results.append(fn(make_input()))
    return results, any("contiguous chunk" in str(warning.message) for warning in caught)


def assert_goes_to_cudnn(layer):
    assert len({weight.untyped_storage().data_ptr() for weight in layer.parameters()}) == 1
    assert "CudnnRnn" in layer(randn(1, 1, 8))[0].grad_fn.name()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_between_two_linear_layers(name, dtype):
    def scenario(jit):
        first, layer = nn.Linear(8, 8), LAYERS[name]()
        last = nn.Linear(16 if layer.bidirectional else 8, 4)
        model = nn.ModuleList([first, layer, last]).cuda()

        def fn(x):
            y, states = layer(first(x))
            return last(y), *(states if isinstance(states, tuple) else [states])

        results = steps(jit(fn, fullgraph=True), model, lambda: randn(3, 2, 8), dtype)
        assert_goes_to_cudnn(layer)
        return results

    assert_like_eager(scenario, unfused, ROUNDED)


def test_a_packed_sequence():
    def scenario(jit):
        layer = nn.LSTM(8, 8).cuda()
        fn = jit(lambda x: layer(pack_padded_sequence(x, [3, 2]))[1])
        return steps(fn, layer, lambda: randn(3, 2, 8), torch.float16)

    assert_like_eager(scenario, unfused, ROUNDED)


class Predictor(nn.Module):
    """It flattens its weights in `forward`, as some of NeMo's networks do."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(5, 8), nn.LSTM(8, 8), nn.Linear(8, 4)

    def forward(self, tokens):
        self.lstm.flatten_parameters()
        return self.out(self.lstm(self.embed(tokens))[0])


@pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")
def test_flatten_parameters():
    made = []

    def scenario(jit):
        model = Predictor().cuda()
        made.append(jit(model))
        results = steps(made[-1], model, lambda: torch.randint(5, (3, 2)).cuda(), torch.bfloat16)
        assert_goes_to_cudnn(model.lstm)
        return results

    assert_like_eager(scenario, unfused, ROUNDED)
    assert list(thunder.compile_stats(made[-1]).last_split.compiled) == ["embed", "lstm", "out"]
