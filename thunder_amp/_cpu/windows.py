"""What a filter sees of a batch of images, as a matrix that is not written out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from thunder_amp import _buffers


class Axis(NamedTuple):
    size: int
    positions: int  # of the filter
    taps: int
    padding: int
    stride: int
    dilation: int

    @classmethod
    def of(cls, size: int, taps: int, padding: int, stride: int, dilation: int) -> "Axis":
        positions = (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        return cls(size, positions, taps, padding, stride, dilation)


class Windows(NamedTuple):
    """It has a row for each position of the filter, and a column for each of its taps and each channel."""

    images: Tensor  # batch x height x width x channels
    y: Axis
    x: Axis

    @classmethod
    def of(cls, images: Tensor, *settings: Sequence[int]) -> "Windows":
        """The images have torch's order of dimensions. `settings` are the taps, padding, stride and dilation."""
        y, x = map(Axis.of, images.shape[2:], *settings)
        return cls(images.permute(0, 2, 3, 1), y, x)

    @property
    def shape(self) -> tuple[int, int]:
        batch, _, _, channels = self.images.shape
        return batch * self.y.positions * self.x.positions, self.y.taps * self.x.taps * channels

    def as_factor(self) -> "Tensor | Windows":
        """A filter of one tap that stops at each pixel sees the images themselves."""
        is_pixelwise = all((axis.taps, axis.padding, axis.stride) == (1, 0, 1) for axis in (self.y, self.x))
        return self.images.flatten(0, 2) if is_pixelwise else self

    def copied(self) -> Tensor:
        seen = self.images
        if self.y.padding or self.x.padding:
            seen = F.pad(seen, (0, 0, self.x.padding, self.x.padding, self.y.padding, self.y.padding))
        for dim, axis in enumerate((self.y, self.x), 1):
            seen = seen.unfold(dim, axis.dilation * (axis.taps - 1) + 1, axis.stride)[..., :: axis.dilation]
        seen = seen.movedim(3, -1)
        return _buffers.empty(seen.shape, seen.dtype).copy_(seen).view(self.shape)
