"""Kernels for the CPU, and the passes that choose them. The Inductor backend brings these."""

from thunder_amp._cpu.attention import choose_attention
from thunder_amp._cpu.batch_norm import split_batch_norms
from thunder_amp._cpu.buffers import reserve_buffers, use_buffers
from thunder_amp._cpu.casting_products import cast_in_products
from thunder_amp._cpu.convolution import use_channels_last
from thunder_amp._cpu.dropout import draw_masks
from thunder_amp._cpu.embedding import add_embedding_rows
from thunder_amp._cpu.filters import arrange_filters
from thunder_amp._cpu.kernels import LEAST_WORK, has_native_products
from thunder_amp._cpu.native import with_quick_rounding
from thunder_amp._cpu.padding import fold_padding
from thunder_amp._cpu.pixels import multiply_pixels, normalize_in_products
from thunder_amp._cpu.products import arrange_weights, choose_products, takes_long, widen_in_products
from thunder_amp._cpu.unread_results import drop_unread_results
from thunder_amp._transforms import BackendPasses, on_each

__all__ = ["LEAST_WORK", "PASSES", "has_native_products", "with_quick_rounding"]

PASSES = BackendPasses(
    before_cache=[
        on_each(draw_masks),
        on_each(add_embedding_rows),
        fold_padding,
        use_channels_last,
        on_each(multiply_pixels),
        on_each(widen_in_products),
        drop_unread_results,
        normalize_in_products,
        on_each(split_batch_norms),
    ],
    after_cache=[arrange_weights, arrange_filters, cast_in_products, reserve_buffers],
    after_fusion=[choose_products, choose_attention, use_buffers],
    is_slow=takes_long,
)
