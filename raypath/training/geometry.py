"""Blurs, crops, flips and resizes a batch of images (batch, channels, h, w), with different settings for each image.

All four are separable, and along one axis each makes a row from a weighted sum of a few rows. `embedding_bag` does
just that in one pass, on any device, and unlike `grid_sample` it can antialias.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_CROP_AREAS = (0.5, 1.0)
_CROP_ASPECT = 4 / 3
_CROP_TRIES = 10
_BLUR_RADIUS_PX = 2


class Taps(NamedTuple):
    """A filter along one axis: the rows that make each new row, and their weights. Both are (batch, new rows, taps)."""

    rows: Tensor
    weights: Tensor

    def of(self, samples: slice) -> "Taps":
        return Taps(self.rows[samples], self.weights[samples])


def draw_crops(count: int, size_px: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draws the corners and sizes (count, 2) of crops with half to all of the area, in the axis order of `size_px`."""
    areas = size_px.prod() * generator.uniform(*_CROP_AREAS, (count, _CROP_TRIES, 1))
    aspects = _CROP_ASPECT ** generator.uniform(-1, 1, (count, _CROP_TRIES, 1))
    tries = np.sqrt(areas * aspects ** [-1, 1]).round().astype(int)
    tries[:, -1] = np.minimum(tries[:, -1], size_px)  # so that at least the last try fits
    first_fitting = (tries <= size_px).all(2).argmax(1)
    sizes = tries[np.arange(count), first_fitting]
    return (generator.random((count, 2)) * (size_px - sizes + 1)).astype(int), sizes


def resize_taps(start_px: Tensor, length_px: Tensor, flipped: Tensor, side_px: int, longest_px: int) -> Taps:
    """Returns the taps that resize each sample's span of rows to `side_px` rows, bilinearly and with antialiasing.

    No span may be longer than `longest_px`.
    """
    start_px, length_px, flipped = (tensor[:, None, None] for tensor in (start_px, length_px, flipped))
    steps = torch.arange(side_px, device=start_px.device)[:, None] + 0.5
    scale = length_px / side_px
    centres = torch.where(flipped, side_px - steps, steps) * scale - 0.5
    reach = scale.clamp(min=1)
    taps = torch.arange(1, math.ceil(2 * max(1, longest_px / side_px)) + 1, device=start_px.device)
    rows = (centres - reach).floor().long() + taps
    inside = rows.clamp(min=0).minimum(length_px - 1)
    weights = (1 - (rows - centres).abs() / reach).clamp(min=0) * (rows == inside)
    return Taps(start_px + inside, weights / weights.sum(2, keepdim=True))


def blur_taps(sigma_px: Tensor, length_px: int) -> Taps:
    """Returns the taps of a five-tap Gaussian blur for each sample, mirrored at the ends."""
    offsets = torch.arange(-_BLUR_RADIUS_PX, _BLUR_RADIUS_PX + 1, device=sigma_px.device)
    rows = (torch.arange(length_px, device=sigma_px.device)[:, None] + offsets).abs()
    weights = (-0.5 * (offsets / sigma_px[:, None, None]) ** 2).softmax(2)
    return Taps(*torch.broadcast_tensors(rows.minimum(2 * (length_px - 1) - rows), weights))


def resample(images: Tensor, down: list[Taps], across: list[Taps]) -> Tensor:
    """Applies the `down` taps along the images' height, and then the `across` taps along their width."""
    for axis in (down, across):
        for taps in axis:
            images = _sum_rows(images, taps)
        images = _transposed(images)
    return images


def _sum_rows(images: Tensor, taps: Taps) -> Tensor:
    """Returns images whose rows are the weighted sums that the taps describe."""
    batch, channels, height, width = images.shape
    first_rows = torch.arange(0, batch * channels * height, height, device=images.device).view(batch, channels, 1, 1)
    rows = first_rows + taps.rows[:, None]
    weights = taps.weights[:, None].expand_as(rows)
    table = images.reshape(-1, width)
    summed = F.embedding_bag(rows.flatten(0, 2), table, per_sample_weights=weights.flatten(0, 2), mode="sum")
    return summed.view(batch, channels, -1, width)


def _transposed(images: Tensor) -> Tensor:
    """Returns `images.mT.contiguous()`, several times as fast on a CPU, where `channel_shuffle` is vectorised."""
    batch, channels, height, width = images.shape
    as_pixels = images.reshape(-1, 1, 1, height * width).permute(0, 3, 1, 2)
    return F.channel_shuffle(as_pixels, height).reshape(batch, channels, width, height)
