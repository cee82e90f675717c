"""A recurrent network that flattens its weights in `forward`, as some of NeMo's do."""

import pytest
import thunder
import torch
from torch import nn

from tests.cuda import standin
from tests.cuda.support import needs_cuda
from tests.helpers import ROUNDED, assert_like_eager, gradients, unfused

pytestmark = needs_cuda


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(5, 8), nn.LSTM(8, 8), nn.Linear(8, 4)

    def forward(self, tokens):
        self.lstm.flatten_parameters()
        return self.out(self.lstm(self.embed(tokens))[0])


@pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")
def test_flatten_parameters(monkeypatch):
    """With cuDNN it compares the weights' addresses. The stand-in has no cuDNN, so there it is led just that far."""
    if standin.is_active():
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
        monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)
    made = []

    def scenario(jit):
        model, results = Predictor().cuda(), []
        made.append(jit(model))
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                y = made[-1](torch.randint(5, (3, 2)).cuda())
            results.append((y, gradients(y, *model.parameters())))
        return results

    assert_like_eager(scenario, unfused, ROUNDED)
    assert list(thunder.compile_stats(made[-1]).last_split.compiled) == ["embed", "lstm", "out"]
