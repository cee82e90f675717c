"""The ops that every backend may fuse."""

import torch

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default)

# Besides the pointwise ops. Large matrix products, attention, random ops and ops that check indices stay with torch.
FUSIBLE = {
    *(aten.view, aten.reshape, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.expand, aten.alias),
    *(aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten._to_copy, aten.clone, aten.cat, aten.stack, aten.constant_pad_nd, aten.slice_backward, aten.select_backward),
    *(aten.full, aten.zeros, aten.ones, aten.scalar_tensor, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.masked_fill, aten.where, aten.tril, aten.triu),
    *(aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward, aten.threshold_backward, aten.hardtanh),
    *(aten._softmax, aten._softmax_backward_data, aten._log_softmax, aten._log_softmax_backward_data),
    *(aten.native_layer_norm, aten.native_layer_norm_backward, aten.native_dropout_backward),
}
