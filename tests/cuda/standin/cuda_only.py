"""CPU arithmetic for the operators that the CPU lacks, or runs with other dtypes than CUDA does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from tests.cuda.standin.memory import on_device, on_host, write

aten = torch.ops.aten


def _wide(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _softmax(op: OpOverload) -> Callable[..., Tensor]:
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op: OpOverload) -> Callable[..., Tensor]:
    return lambda grad, out, dim, input_dtype: op(grad, out, dim, grad.dtype).to(input_dtype)


def _gelu(x: Tensor, **options: Any) -> Tensor:
    """On some CPUs it goes to oneDNN, which gives NaN for infinity. Float64 never does."""
    return aten.gelu(x.double(), **options).to(x.dtype)


def _addmm_into(total: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, *, out: Tensor, **factors: Any) -> Tensor:
    return out.copy_(torch.addmm(total, a.to(out_dtype), b.to(out_dtype), **factors))


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    out, mean, rstd = aten.native_layer_norm(_wide(x), shape, _wide(weight), _wide(bias), eps)
    return out.to(x.dtype), mean, rstd  # CUDA keeps the statistics in float32


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Any, mean: Any, rstd: Any, w: Any, b: Any, mask: Any) -> Any:
    grads = aten.native_layer_norm_backward(_wide(grad), _wide(x), shape, mean, rstd, _wide(w), _wide(b), mask)
    return tuple(g if g is None else g.to(x.dtype) for g in grads)


def _lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    i, f, g, o = sum(_wide(t) for t in (input_gates, hidden_gates, *biases) if t is not None).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return tuple(t.to(cx.dtype) for t in (o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)))


def _lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Tensor, cy: Tensor, gates: Tensor, has_bias: bool) -> Any:
    i, f, g, o = _wide(gates).chunk(4, 1)
    grad_hy, grad_cy = (0 if grad is None else _wide(grad) for grad in (grad_hy, grad_cy))
    squashed = _wide(cy).tanh()
    grad_c = grad_hy * o * (1 - squashed**2) + grad_cy
    parts = [grad_c * g * i * (1 - i), grad_c * cx * f * (1 - f), grad_c * i * (1 - g**2)]
    grad_gates = torch.cat([*parts, grad_hy * squashed * o * (1 - o)], 1).to(cx.dtype)
    return grad_gates, (grad_c * f).to(cx.dtype), grad_gates.sum(0) if has_bias else None


def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Any = None, bias: Any = None) -> Any:
    ir, iz, input_n = (_wide(input_gates) + (0 if input_bias is None else input_bias)).chunk(3, 1)
    hr, hz, hidden_n = (_wide(hidden_gates) + (0 if bias is None else bias)).chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return (n + z * (hx - n)).to(hx.dtype), torch.cat([r, z, n, _wide(hx), hidden_n], 1).to(hx.dtype)


def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    r, z, n, hx, hidden_n = _wide(workspace).chunk(5, 1)
    grad_n, grad_z = grad * (1 - z) * (1 - n**2), grad * (hx - n) * z * (1 - z)
    grad_r = grad_n * hidden_n * r * (1 - r)
    gates = [torch.cat([grad_r, grad_z, last], 1).to(grad.dtype) for last in (grad_n, grad_n * r)]
    return *gates, (grad * z).to(grad.dtype), *(g.sum(0) if has_bias else None for g in gates)


def _cudnn_convolution(
    x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: Any
) -> Any:
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _cudnn_transposed(
    x: Tensor, weight: Tensor, padding: Any, extra: Any, stride: Any, dilation: Any, *rest: Any
) -> Any:
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, rest[0])


def _cudnn_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    out, mean, rstd = aten.native_batch_norm(_wide(x), *rest)
    return out.to(x.dtype), mean, rstd, torch.empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x: Tensor, grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *tensors, eps, _ = rest
    grad_x, *others = aten.native_batch_norm_backward(_wide(grad), _wide(x), *tensors, True, eps, [True] * 3)
    return grad_x.to(x.dtype), *others


def _recur(x: Tensor, weights: Any, per_cell: int, states: Any, settings: Any) -> tuple[Tensor, ...]:
    """The output and the last states, from the settings that cuDNN's forward and backward share."""
    mode, hidden, projected, layers, batch_first, dropout, train, bidirectional, batch_sizes, _ = settings
    if dropout and train:
        raise NotImplementedError("The stand-in has no values for cuDNN's dropout.")
    rnn = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    has_biases, rows = per_cell - bool(projected) == 4, (1, 1, 4, 3)[mode] * hidden
    shapes = [(rows, -1)] * 2 + [(rows,)] * 2 * has_biases + [(projected, -1)] * bool(projected)
    weights = [w.view(shapes[index % per_cell]) for index, w in enumerate(weights)]  # autocast's come as columns
    shared = states if rnn is torch.lstm else states[0], weights, has_biases, layers, 0.0, train, bidirectional
    return rnn(x, torch.tensor(batch_sizes), *shared) if batch_sizes else rnn(x, *shared, batch_first)


def _cudnn_rnn(x: Tensor, weights: Any, per_cell: int, flat: Any, hx: Tensor, cx: Any, *settings: Any) -> Any:
    states = [state.double() for state in (hx, cx) if state is not None]
    out, hy, *cy = (
        y.to(x.dtype) for y in _recur(x.double(), [w.double() for w in weights], per_cell, states, settings)
    )
    return out, hy, cy[0] if cy else x.new_empty(0), torch.empty(0, dtype=torch.uint8), x.new_empty(0)


def _cudnn_rnn_backward(x: Tensor, weights: Any, per_cell: int, flat: Any, hx: Tensor, cx: Any, *rest: Any) -> Any:
    _, *cotangents = rest[:4]
    *settings, _, _ = rest[4:]
    if not settings[6]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [t.double().detach().requires_grad_() for t in (x, hx, cx, *weights) if t is not None]
        states = leaves[1 : -len(weights)]
        results = _recur(leaves[0], leaves[-len(weights) :], per_cell, states, settings)
        total = sum((y * grad).sum() for y, grad in zip(results, cotangents, strict=False) if grad is not None)
        grads = [grad.to(x.dtype) for grad in torch.autograd.grad(total, leaves, materialize_grads=True)]
    return grads[0], grads[1], None if cx is None else grads[2], grads[-len(weights) :]


# What runs on the CPU in place of the operator itself.
VARIANTS: dict[OpOverload, Callable[..., Any]] = {
    **{op: _softmax(op) for op in (aten._softmax.default, aten._log_softmax.default)},
    **{
        op: _softmax_backward(op)
        for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
    },
    **{op: decomposition_table[op] for op in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)},
    aten.addmm.dtype_out: _addmm_into,
    aten.gelu.default: _gelu,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten._cudnn_rnn.default: _cudnn_rnn,
    aten._cudnn_rnn_backward.default: _cudnn_rnn_backward,
    aten.cudnn_convolution.default: _cudnn_convolution,
    aten.cudnn_convolution_transpose.default: _cudnn_transposed,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
}


def _attend(named: dict[str, Any]) -> tuple[Tensor, ...]:
    """The attention weights, the scale, and query, key and value with as many heads each, in float32 on the CPU."""
    if named.get("dropout_p"):
        raise NotImplementedError("The stand-in has no values for attention with dropout.")
    q, k, v = (on_host(named[name]).float() for name in ("query", "key", "value"))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scale = named.get("scale") or 1 / math.sqrt(q.shape[-1])
    scores = q @ k.mT * scale
    if named.get("attn_bias") is not None:
        scores += on_host(named["attn_bias"])
    if named.get("is_causal"):
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return aten._safe_softmax(scores, -1), scale, q, k, v


def _attention(named: dict[str, Any]) -> list[Tensor]:
    weights, _, _, _, v = _attend(named)
    return [weights @ v]


def _attention_backward(named: dict[str, Any]) -> list[Tensor]:
    weights, scale, q, k, v = _attend(named)
    grad = on_host(next(iter(named.values()))).float()
    grad_scores = aten._softmax_backward_data(grad @ v.mT, weights, -1, torch.float32)
    shared = [grad_scores.mT @ q * scale, weights.mT @ grad]
    return [grad_scores @ k * scale, *(g.unflatten(1, (named["key"].shape[1], -1)).sum(2) for g in shared), grad_scores]


def attention_kernels() -> dict[OpOverload, Callable[..., Any]]:
    """The fused attention operators. Their meta kernels lay out the results, and plain arithmetic fills them."""

    def kernel(op: OpOverload, arithmetic: Callable[[dict[str, Any]], list[Tensor]]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
            layouts = op(*map(_to_meta, args), **kwargs)
            outs = [on_device(_zeros_like(t)) if isinstance(t, Tensor) else t for t in layouts]
            for out, value in zip(outs, arithmetic(named), strict=False):
                if out is not None:
                    write(out, value)
            return tuple(outs)

        return run

    kernels = {}
    for kind in ("flash", "efficient", "cudnn"):
        name = f"_scaled_dot_product_{kind}_attention"
        for op, arithmetic in ((name, _attention), (f"{name}_backward", _attention_backward)):
            overload = getattr(aten, op).default
            kernels[overload] = kernel(overload, arithmetic)
    return kernels


def _to_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _zeros_like(meta: Tensor) -> Tensor:
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu").zero_()
