"""Passes from trace to trace. Each says what it needs and what it leaves."""

from thunder_amp._transforms.autocast import AutocastTransform, emit_backward_casts
from thunder_amp._transforms.batching import batch_casts
from thunder_amp._transforms.foreign import adopt
from thunder_amp._transforms.freeing import delete_after_last_use
from thunder_amp._transforms.grad_mode import restore_grad_mode
from thunder_amp._transforms.gradients import separate_gradients
from thunder_amp._transforms.linear import fold_views_into_products, transpose_in_cache
from thunder_amp._transforms.loss import LEAST_CLASSES, fuse_losses, is_loss_step
from thunder_amp._transforms.masks import share_masks
from thunder_amp._transforms.matmul import fold_batched_products, is_linear
from thunder_amp._transforms.passes import BackendPasses, Context, Pair, PairPass, TracePass, aligned, on_each, rejoined
from thunder_amp._transforms.recompute import recompute_cheap_values
from thunder_amp._transforms.simplifying import ALWAYS_CONTIGUOUS, shorten_views, simplify
from thunder_amp._transforms.uses import uses_of
from thunder_amp._transforms.weights import cache_weight_casts, is_cached

__all__ = [
    "ALWAYS_CONTIGUOUS",
    "LEAST_CLASSES",
    "AutocastTransform",
    "BackendPasses",
    "Context",
    "Pair",
    "PairPass",
    "TracePass",
    "adopt",
    "aligned",
    "batch_casts",
    "cache_weight_casts",
    "delete_after_last_use",
    "emit_backward_casts",
    "fold_batched_products",
    "fold_views_into_products",
    "fuse_losses",
    "is_cached",
    "is_linear",
    "is_loss_step",
    "on_each",
    "recompute_cheap_values",
    "rejoined",
    "restore_grad_mode",
    "separate_gradients",
    "share_masks",
    "shorten_views",
    "simplify",
    "transpose_in_cache",
    "uses_of",
]
