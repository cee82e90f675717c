"""Cross-entropy over many classes, without a tensor of log-probabilities.

_match    finds a log-softmax whose result only a loss reads, with its backward
_softmax  the passes over the logits
_rows     the loss and its gradient from a few numbers for each row
_loops    loops over parts of the logits
_blocks   the output layer and those numbers, a block of classes at a time
_bands    the same and its gradients, a band of rows at a time
_guess    the guess at the loss's own gradient, which the bands need
_rewrite  puts these in the place of what was found
"""

from thunder_amp._transforms.loss._match import LEAST_CLASSES
from thunder_amp._transforms.loss._rewrite import fuse_losses, is_loss_step

__all__ = ["LEAST_CLASSES", "fuse_losses", "is_loss_step"]
