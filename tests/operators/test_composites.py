"""Modules, and functions that autocast affects only through the operators inside them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.operators.sample import VARIANTS, T, by_device, check, const, indices, mask, named, positive, unit
from tests.operators.sample import Sample as S

attend = F.scaled_dot_product_attention
Q, KV, SEQUENCE = T(2, 4, 5, 8), T(2, 4, 6, 8), T(5, 2, 8)

FUNCTIONS = {
    "einsum of three": S(torch.einsum, "ij,jk,kl->il", T(2, 3), T(3, 4), T(4, 5)),
    "einsum with no product": S(torch.einsum, "ii->i", T(3, 3)),
    "einsum of an outer product": S(torch.einsum, "...i,j->...ij", T(2, 3), T(4)),
    "cross_entropy with options": S(
        F.cross_entropy, T(6, 4), indices(4, 6), positive(4, grad=False), ignore_index=1, label_smoothing=0.1
    ),
    "cross_entropy of probabilities": S(F.cross_entropy, T(3, 4), unit(3, 4), reduction="none"),
    "cross_entropy of images": S(F.cross_entropy, T(2, 4, 3, 3), indices(4, 2, 3, 3)),
    "causal attention": S(attend, Q, Q, Q, is_causal=True, scale=0.3),
    "attention with a boolean mask": S(attend, Q, KV, KV, mask(5, 6)),
    "attention with a learnt bias": S(attend, Q, KV, KV, T(2, 1, 5, 6)),
    "attention with grouped queries": S(attend, Q, T(2, 2, 6, 8), T(2, 2, 6, 8), enable_gqa=True),
    "attention with dropout": S(attend, T(2, 5, 8), T(2, 6, 8), T(2, 6, 8), dropout_p=0.3),
    "pinv": S(torch.linalg.pinv, const(3, 3)),
    "normalize": S(F.normalize, T(3, 4)),
    "gumbel_softmax": S(F.gumbel_softmax, T(3, 4), hard=True),
    "matrix_power": S(torch.linalg.matrix_power, T(3, 3), 3),
    "inner, outer and kron": S(lambda x, y: (torch.inner(x, y), torch.outer(x, y), torch.kron(x, y)), T(3), T(3)),
    "affine_grid": S(
        lambda x, t: F.grid_sample(x, F.affine_grid(t, x.shape, False), align_corners=False), Q, T(2, 2, 3)
    ),
}


def _modules():
    torch.manual_seed(0)
    convolutional = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    return {
        "Linear and norms": S(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.RMSNorm(8)), SEQUENCE),
        "Conv2d and BatchNorm": S(convolutional, Q),
        "ConvTranspose2d and norms": S(
            nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.PReLU()), Q
        ),
        "Embedding": S(nn.Sequential(nn.Embedding(7, 8, padding_idx=0), nn.Linear(8, 3)), indices(7, 2, 5)),
        "Bilinear": S(nn.Bilinear(3, 4, 5), T(2, 3), T(2, 4)),
        "CrossEntropyLoss": S(nn.CrossEntropyLoss(torch.rand(4)), T(3, 4), indices(4, 3)),
        "MultiheadAttention": S(nn.MultiheadAttention(8, 2), SEQUENCE, T(6, 2, 8), T(6, 2, 8)),
        "MultiheadAttention with masks": S(
            nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True),
            *(SEQUENCE, T(6, 2, 4), T(6, 2, 6)),
            key_padding_mask=mask(2, 6),
            attn_mask=mask(5, 6),
            need_weights=False,
        ),
        "TransformerEncoderLayer": S(nn.TransformerEncoderLayer(8, 2, 16, 0.0, norm_first=True), SEQUENCE, T(5, 5)),
        "TransformerDecoderLayer": S(nn.TransformerDecoderLayer(8, 2, 16, 0.0, batch_first=True), SEQUENCE, T(5, 3, 8)),
        "Transformer": S(nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True), SEQUENCE, T(5, 3, 8)),
        "RNN": S(nn.RNN(8, 4, nonlinearity="relu"), SEQUENCE),
        "GRU": S(nn.GRU(8, 4, 2, dropout=0.2, bidirectional=True), SEQUENCE, T(4, 2, 4)),
        "LSTM": S(nn.LSTM(8, 4, 2, batch_first=True), SEQUENCE),
        "LSTM with a projection": S(nn.LSTM(8, 4, proj_size=3), SEQUENCE, (T(1, 2, 3), T(1, 2, 4))),
        "RNNCell": S(nn.RNNCell(8, 4), T(2, 8)),
        "GRUCell": S(nn.GRUCell(8, 4), T(2, 8), T(2, 4)),
        "LSTMCell": S(nn.LSTMCell(8, 4), T(8)),
    }


with torch.random.fork_rng([]):
    MODULES = _modules()


@by_device
@named(FUNCTIONS | MODULES)
@pytest.mark.filterwarnings("ignore:.*(Mismatch dtype|projections)")
def test_composite(sample, device):
    returned = [check(sample, VARIANTS[name], device) for name in ("float32 in bf16", "mixed in fp16")]
    assert any(returned)
