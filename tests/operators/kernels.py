"""A call of each operator that has an autocast kernel on the CPU or on CUDA. test_coverage.py keeps this complete."""

import torch
import torch.nn.functional as F
from torch import fft, linalg

from tests.operators.sample import Sample as S
from tests.operators.sample import T, const, definite, indices, positive, signs, triangular, unit

aten = torch.ops.aten


def _each(namespace, names, /, *args, **kwargs):
    """One call for several functions. Those that the installed torch lacks have no kernel either."""
    prefix = "" if namespace in (torch, F) else f"{namespace.__name__.rpartition('.')[2]}."
    return {
        prefix + name: S(getattr(namespace, name), *args, **kwargs) for name in names.split() if name in dir(namespace)
    }


_CONV = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)  # stride, padding, dilation, transposed, output padding, groups
_IMAGE, _FILTERS = T(2, 3, 5, 5), T(4, 3, 3, 3)

PRODUCTS = {
    **_each(torch, "mm matmul chain_matmul", T(3, 4), T(4, 5)),
    **_each(torch, "addmm _addmm_activation", T(5), T(3, 4), T(4, 5)),
    **_each(torch, "addbmm baddbmm", T(3, 5), T(2, 3, 4), T(2, 4, 5), beta=0.5, alpha=2),
    **_each(torch, "dot vdot", T(5), T(5)),
    "bmm": S(torch.bmm, T(2, 3, 4), T(2, 4, 5)),
    "mv": S(torch.mv, T(3, 4), T(4)),
    "addmv": S(torch.addmv, T(3), T(3, 4), T(4)),
    "addr": S(torch.addr, T(3, 4), T(3), T(4)),
    "linear": S(F.linear, T(2, 3, 4), T(5, 4), T(5)),
    "bilinear": S(F.bilinear, T(2, 3), T(2, 4), T(5, 3, 4), T(5)),
    "einsum": S(torch.einsum, "bij,bjk->bik", T(2, 3, 4), T(2, 4, 5)),
    "tensordot": S(torch.tensordot, T(2, 3, 4), T(3, 4, 5)),
    "cross": S(torch.cross, T(4, 3), T(4, 3), dim=1),
    "linalg.vecdot": S(linalg.vecdot, T(3, 4), T(3, 4)),
    "linalg.multi_dot": S(linalg.multi_dot, [T(2, 3), T(3, 4), T(4, 5)]),
    "prelu": S(F.prelu, T(2, 3, 4), T(3)),
    "attention": S(F.scaled_dot_product_attention, T(2, 2, 4, 8), T(2, 2, 6, 8), T(2, 2, 6, 8)),
}

CONVOLUTIONS = {
    **{f"conv{n}d": S(getattr(F, f"conv{n}d"), T(2, 3, *[5] * n), T(4, 3, *[3] * n), T(4)) for n in (1, 2, 3)},
    **{
        f"conv{n}d same": S(getattr(F, f"conv{n}d"), T(2, 4, *[4] * n), T(4, 2, *[3] * n), padding="same", groups=2)
        for n in (1, 2, 3)
    },
    **{
        f"conv_transpose{n}d": S(getattr(F, f"conv_transpose{n}d"), T(2, 3, *[3] * n), T(3, 4, *[2] * n), T(4), 2)
        for n in (1, 2, 3)
    },
    "conv_tbc": S(torch.conv_tbc, T(5, 2, 3), T(3, 3, 4), T(4)),
    "convolution": S(torch.convolution, _IMAGE, _FILTERS, T(4), *_CONV),
    "_convolution": S(torch._convolution, _IMAGE, _FILTERS, T(4), *_CONV, False, False, True, True),
    "_convolution.deprecated": S(torch._convolution, _IMAGE, _FILTERS, None, *_CONV, False, False, True),
}

POINTWISE = {
    **_each(torch, "acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt", unit(3, 4)),
    **_each(torch, "addcdiv addcmul", T(3, 4), T(3, 4), positive(4), value=0.5),
    **_each(torch, "atan2 pow polar", positive(3, 4), T(3, 4)),
    "pow of a number": S(torch.pow, 2.0, T(3, 4)),
    "pow to a number": S(torch.pow, T(3, 4), 3),
    "softplus": S(F.softplus, T(3, 4), beta=2.0),
    "view_as_complex": S(lambda x: torch.view_as_complex(x.contiguous()), T(3, 2)),
    "fake_quantize": S(torch.fake_quantize_per_tensor_affine, T(3, 4), 0.1, 0, -8, 7),
}

REDUCTIONS = {
    **_each(torch, "sum prod trace", T(3, 4)),
    **_each(torch, "cumsum cumprod logsumexp softmax log_softmax", T(3, 4), 1),
    **_each(torch, "frobenius_norm nuclear_norm", T(3, 4), [0, 1]),
    **_each(torch, "quantile nanquantile", T(3, 5), 0.3, dim=1),
    **_each(torch, "dist cdist cosine_similarity", T(3, 4), T(3, 4)),
    **_each(linalg, "vector_norm matrix_norm", T(3, 4), 2),
    "sum over a dimension": S(torch.sum, T(3, 4), 1, keepdim=True),
    "prod over a dimension": S(torch.prod, T(3, 4), 1),
    "quantile of tensor": S(torch.quantile, T(3, 5), unit(2, grad=False), dim=1),
    "nanquantile of tensor": S(torch.nanquantile, T(3, 5), unit(2, grad=False), dim=1),
    "norm": S(aten.norm.Scalar, T(3, 4), 3),
    "norm over a dimension": S(aten.norm.ScalarOpt_dim, T(3, 4), 2, [1]),
    "nuclear_norm of all": S(torch.nuclear_norm, T(3, 4)),
    "linalg.matrix_norm by name": S(linalg.matrix_norm, T(3, 4), "fro"),
    "pdist": S(F.pdist, T(3, 4)),
    "renorm": S(torch.renorm, T(3, 4), 2, 0, 1.0),
    "layer_norm": S(F.layer_norm, T(2, 3, 4), (4,), T(4), T(4)),
    "native_layer_norm": S(torch.native_layer_norm, T(2, 3, 4), (4,), T(4), T(4), 1e-5),
    "group_norm": S(F.group_norm, T(2, 4, 3, 3), 2, T(4), T(4)),
    "rms_norm": S(F.rms_norm, T(2, 3, 4), (4,), T(4)),
}

INDEXING = {
    **_each(torch, "cat stack", [T(3, 4), T(3, 4)], 1),
    "index_copy": S(torch.index_copy, T(5, 4), 0, indices(5, 2), T(2, 4)),
    "index_put": S(torch.index_put, T(5, 4), (indices(5, 2),), T(2, 4), accumulate=True),
    "scatter_add": S(torch.scatter_add, T(8, 4), 0, indices(8, 2, 4), T(2, 4)),
}

_LOG_PROBABILITIES = T(6, 2, 4, values=lambda x: x.log_softmax(2))
LOSSES = {
    **_each(F, "l1_loss mse_loss huber_loss smooth_l1_loss", T(3, 4), T(3, 4)),
    **_each(F, "binary_cross_entropy binary_cross_entropy_with_logits poisson_nll_loss", unit(3, 4), unit(3, 4)),
    **_each(F, "soft_margin_loss hinge_embedding_loss", T(3, 4), signs(3, 4)),
    **_each(F, "nll_loss cross_entropy multi_margin_loss", T(3, 4), indices(4, 3)),
    "nll_loss2d": S(aten.nll_loss2d, T(2, 4, 3, 3), indices(4, 2, 3, 3)),
    "kl_div": S(F.kl_div, T(3, 4), unit(3, 4), reduction="batchmean"),
    "cosine_embedding_loss": S(F.cosine_embedding_loss, T(3, 4), T(3, 4), signs(3)),
    "margin_ranking_loss": S(F.margin_ranking_loss, T(5), T(5), signs(5)),
    "triplet_margin_loss": S(F.triplet_margin_loss, T(3, 4), T(3, 4), T(3, 4)),
    "multilabel_margin_loss": S(F.multilabel_margin_loss, T(3, 4), indices(5, 3, 4, start=-1)),
    "multilabel_margin_loss_forward": S(aten.multilabel_margin_loss_forward, T(3, 4), indices(4, 3, 4), 1),
    "ctc_loss": S(F.ctc_loss, _LOG_PROBABILITIES, indices(3, 2, 2, start=1), [6, 5], [2, 1]),
    "ctc_loss of tensors": S(
        F.ctc_loss, _LOG_PROBABILITIES, indices(3, 2, 2, start=1), indices(2, 2, start=5), indices(2, 2, start=1)
    ),
}


def _resize(rank, mode, **more):
    return S(F.interpolate, T(2, 2, *[3] * rank), scale_factor=2, mode=mode, **more)


_VOLUME, _GRID = T(2, 2, 4, 4, 4), (T(2, 2, 4, 4), unit(2, 3, 3, 2), 0, 0, False)
IMAGES = {
    **_each(F, "avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d", _VOLUME, 2),
    **_each(torch, "grid_sampler grid_sampler_2d _grid_sampler_2d_cpu_fallback", *_GRID),
    "grid_sampler_3d": S(torch.grid_sampler_3d, _VOLUME, unit(2, 2, 2, 2, 3), 0, 0, False),
    "fractional_max_pool2d": S(F.fractional_max_pool2d, _IMAGE, 2, 3, _random_samples=unit(2, 3, 2, grad=False)),
    "fractional_max_pool3d": S(F.fractional_max_pool3d, _VOLUME, 2, 2, _random_samples=unit(2, 2, 3, grad=False)),
    "max_unpool2d": S(F.max_unpool2d, T(1, 2, 2, 2), indices(16, 1, 2, 2, 2), 2),
    "max_unpool3d": S(F.max_unpool3d, T(1, 2, 2, 2, 2), indices(64, 1, 2, 2, 2, 2), 2),
    **{f"reflection_pad{n}d": S(F.pad, T(2, 2, *[4] * n), (1, 2) * n, "reflect") for n in (1, 2)},
    **{f"replication_pad{n}d": S(F.pad, T(2, 2, *[4] * n), (1, 2) * n, "replicate") for n in (1, 2, 3)},
    **{f"{mode} {n}d": _resize(n, mode) for mode in ("nearest", "nearest-exact") for n in (1, 2, 3)},
    **{
        f"{mode} resizing": _resize(n, mode)
        for n, mode in ((1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear"))
    },
    **{f"{mode} antialiased": _resize(2, mode, antialias=True) for mode in ("bilinear", "bicubic")},
}

SPECTRA = {
    **_each(fft, "fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn irfft irfft2 irfftn hfft ihfft", T(4, 8)),
    "stft": S(aten.stft.default, T(16), 8, 4, 8, const(8), False, None, True),
    "stft.center": S(aten.stft.center, T(16), 8, 4, 8, const(8), return_complex=True),
}

_REFLECTORS = const(4, 3), unit(3, grad=False)
LINEAR_ALGEBRA = {
    **_each(torch, "inverse pinverse svd _lu_with_info", definite(3)),
    # Where these operators are gone, torch keeps functions of their names that only raise.
    **{name: S(getattr(torch, name), definite(3)) for name in ("cholesky", "qr") if hasattr(aten, name)},
    **_each(linalg, "cholesky cholesky_ex inv inv_ex qr svd svdvals eigh eigvalsh cond matrix_sqrth", definite(3)),
    **_each(linalg, "solve tensorsolve", definite(3), T(3)),
    "linalg.eig": S(lambda x: [y.abs() for y in linalg.eig(x)], definite(3)),
    "linalg.eigvals": S(linalg.eigvals, definite(3)),
    "linalg.lstsq": S(linalg.lstsq, T(4, 3), T(4, 2), driver="gels"),
    "linalg.tensorinv": S(linalg.tensorinv, definite(3), 1),
    "linalg.cond by name": S(linalg.cond, definite(3, grad=False), "fro"),  # torch 2.10 fails in its backward
    "linalg.matrix_rank": S(linalg.matrix_rank, definite(3), 0.1),
    "linalg.matrix_rank tol_tensor": S(linalg.matrix_rank, definite(3), unit(grad=False)),
    "linalg.matrix_rank atol": S(linalg.matrix_rank, definite(3), atol=0.1),
    "linalg.matrix_rank atol_tensor": S(linalg.matrix_rank, definite(3), atol=unit(grad=False)),
    "linalg.householder_product": S(linalg.householder_product, T(4, 3), unit(3)),
    "geqrf": S(torch.geqrf, const(4, 3)),
    "orgqr": S(torch.orgqr, *_REFLECTORS),
    "ormqr": S(torch.ormqr, *_REFLECTORS, T(4, 2)),
    "cholesky_inverse": S(torch.cholesky_inverse, triangular(3)),
    "cholesky_solve": S(torch.cholesky_solve, T(3, 2), triangular(3)),
    "triangular_solve": S(torch.triangular_solve, T(3, 2), triangular(3), upper=False),
    "lu_solve": S(torch.lu_solve, T(3, 2), definite(3), indices(1, 3, start=3, dtype=torch.int32)),
}


def _cell(gates):
    return T(gates * 4, 3), T(gates * 4, 4), T(gates * 4), T(gates * 4)


RECURRENT = {
    **_each(torch, "rnn_relu_cell rnn_tanh_cell", T(2, 3), T(2, 4), *_cell(1)),
    "gru_cell": S(torch.gru_cell, T(2, 3), T(2, 4), *_cell(3)),
    "lstm_cell": S(torch.lstm_cell, T(2, 3), (T(2, 4), T(2, 4)), *_cell(4)),
}

# The other device has no implementation of these.
CPU_ONLY = {
    "_grid_sampler_2d_cpu_fallback": IMAGES.pop("_grid_sampler_2d_cpu_fallback"),
    "mkldnn_rnn_layer": S(
        # The kernel ignores strides, so that on other tensors eager differs from run to run.
        lambda *tensors: torch.mkldnn_rnn_layer(
            *(x.contiguous() for x in tensors), False, [], 2, 4, 1, True, False, False, True
        )[:3],
        *(T(5, 2, 3), *_cell(4), T(2, 4), T(2, 4)),
    ),
    "_native_multi_head_attention": S(
        lambda x, *weights: torch._native_multi_head_attention(x, x, x, 8, 2, *weights),
        *(const(2, 3, 8), const(24, 8), const(24), const(8, 8), const(8)),
    ),
}
_CUDNN = ([1, 1], [1, 1], 1, False, True, True)  # stride, dilation, groups, benchmark, deterministic, TF32
CUDA_ONLY = {
    "_scaled_dot_product_flash_attention": S(
        lambda *qkv: torch._scaled_dot_product_flash_attention(*qkv)[0], *[T(2, 2, 4, 8)] * 3
    ),
    "_thnn_fused_gru_cell": S(lambda *args: aten._thnn_fused_gru_cell(*args)[0], T(2, 12), T(2, 12), T(2, 4)),
    "_thnn_fused_lstm_cell": S(
        lambda *args: aten._thnn_fused_lstm_cell(*args)[:2], T(2, 16), T(2, 16), T(2, 4), T(16), T(16)
    ),
}
CUDNN_ONLY = {
    "cudnn_convolution": S(torch.cudnn_convolution, const(2, 3, 5, 5), const(4, 3, 3, 3), [0, 0], *_CUDNN),
    "cudnn_convolution_transpose": S(
        torch.cudnn_convolution_transpose, const(2, 3, 5, 5), const(3, 4, 3, 3), [0, 0], [0, 0], *_CUDNN
    ),
    "_cudnn_rnn": S(
        lambda x, h, *weights: torch._cudnn_rnn(
            x, weights, 4, None, h, None, 1, 4, 0, 1, False, 0.0, True, False, [], None
        )[:2],
        *(T(5, 2, 3), T(1, 2, 4), *_cell(1)),
    ),
}

PORTABLE = PRODUCTS | CONVOLUTIONS | POINTWISE | REDUCTIONS | INDEXING | LOSSES | IMAGES | SPECTRA | LINEAR_ALGEBRA
PORTABLE |= RECURRENT
KERNELS = {"cpu": PORTABLE | CPU_ONLY, "cuda": PORTABLE | CUDA_ONLY | CUDNN_ONLY}
