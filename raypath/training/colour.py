"""Changes the colours of a batch of float images (batch, channels, h, w) in 0–255, in place and image by image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_POSTER_STEP = 2 ** (8 - 3)  # keeps three bits of eight
_SOLAR_THRESHOLD = 100


class Jitter(NamedTuple):
    """Each sample's colour jitter. Both arrays are (batch, 2), or (batch, 4) with saturation and hue.

    Attributes:
        amounts: Factors of brightness, contrast and saturation, and a share of a turn of hue.
        order: The columns of `amounts` in the order that they apply, which matters because each one clips.
    """

    amounts: np.ndarray
    order: np.ndarray

    def of(self, samples: slice) -> "Jitter":
        return Jitter(self.amounts[samples], self.order[samples])


def draw_jitter(count: int, strengths: tuple[float, ...], generator: np.random.Generator) -> Jitter:
    """Draws jitters with amounts up to `strengths` either side of no change, in random orders."""
    amounts = generator.uniform(-1, 1, (count, len(strengths))) * strengths
    amounts[:, :3] += 1  # all but hue are factors
    return Jitter(amounts.astype(np.float32), generator.random(amounts.shape).argsort(1))


def jitter(images: Tensor, drawn: Jitter) -> None:
    """Applies each sample's colour changes, in that sample's order."""
    changes = (_brightness, _contrast, _saturation, _hue)
    for step in drawn.order.T:
        for index in set(step):
            chosen = step == index
            amounts = torch.as_tensor(drawn.amounts[chosen, index, None, None, None], device=images.device)
            change_some(images, chosen, changes[index], amounts)


def change_some(images: Tensor, chosen: np.ndarray, change: Callable[..., object], *arguments: Tensor) -> None:
    """Applies an in-place change to the samples that a mask chooses."""
    if chosen.all():
        change(images, *arguments)
    elif chosen.any():
        samples = torch.as_tensor(np.flatnonzero(chosen), device=images.device)
        selected = images.index_select(0, samples)
        change(selected, *arguments)
        images.index_copy_(0, samples, selected)


def posterise(images: Tensor) -> None:
    """Keeps the three highest bits of each value."""
    images.mul_(1 / _POSTER_STEP).floor_().mul_(_POSTER_STEP)


def solarise(images: Tensor) -> None:
    """Inverts the bright values."""
    images.lerp_(255 - images, (images - (_SOLAR_THRESHOLD - 1)).clamp_(0, 1))


def _brightness(images: Tensor, factors: Tensor) -> None:
    images.mul_(factors).clamp_(max=255)


def _contrast(images: Tensor, factors: Tensor) -> None:
    means = _grey(images.mean((2, 3), keepdim=True))
    images.mul_(factors).add_(means * (1 - factors)).clamp_(0, 255)


def _saturation(images: Tensor, factors: Tensor) -> None:
    grey = _grey(images).mul_(1 - factors)
    images.mul_(factors).add_(grey).clamp_(0, 255)


def _hue(images: Tensor, turns: Tensor) -> None:
    """Turns HSV's hue by up to a third of a circle, without leaving RGB.

    Colours with the same lowest and highest channel lie on a hexagon whose side is the chroma. A channel is at the
    highest within one side of its own corner, at the lowest beyond two, and linear between.
    """
    red, green, blue = images.split(1, 1)
    lowest, highest = red.minimum(green).clamp_(max=blue), red.maximum(green).clamp_(min=blue)
    chroma = highest - lowest
    # The distance round the hexagon from the red corner, after the turn.
    position = (chroma - lowest).sub_(red).add_(green).add_(blue).copysign_(green - blue).addcmul_(chroma, 6 * turns)
    for channel, corner in ((red, 0), (green, 2), (blue, -2)):
        from_opposite = torch.sub(position, chroma, alpha=corner, out=channel).abs_().sub_(chroma, alpha=3).abs_()
        from_opposite.sub_(chroma).add_(lowest).clamp_(lowest, highest)


def _grey(images: Tensor) -> Tensor:
    """Returns the luminance of RGB images, or the mean over channels of any others."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, 1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
