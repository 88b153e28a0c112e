"""Augments stored cells into a network's input, a batch at a time on its device, with a random draw for each cell."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypath.errors import InputError
from raypath.training.colour import Jitter, change_some, draw_jitter, jitter, posterise, solarise
from raypath.training.geometry import Taps, blur_taps, draw_crops, resample, resize_taps

# Posterisation and solarisation are each chosen at 0.4, and then applied half the time.
_EFFECTS = {"posterise": 0.2, "blur": 0.2, "solarise": 0.2, "none": 0.4}
_BRIGHTFIELD_JITTER = (0.5, 0.2, 0.2, 0.2)  # brightness, contrast, saturation and hue
_BRIGHTFIELD_SIGMA_PX = 1.5
_FLUORESCENCE_JITTER = (0.8, 0.8)  # brightness and contrast
_FLUORESCENCE_SIGMAS_PX = (0.3, 3.2)
# A CPU works through a batch a few cells at a time, so that they stay in its cache.
_CPU_CHUNK_PIXELS = 256 * 256


class Crops(NamedTuple):
    """Each cell's crop: a corner (y, x) for each modality, and a size (height, width) and a flip that they share."""

    corners_px: dict[str, np.ndarray]
    sizes_px: np.ndarray
    flipped: np.ndarray


class ColourChanges(NamedTuple):
    """How each cell's colours change.

    Attributes:
        effects: The name of each cell's brightfield effect.
        jitters: For each modality, the channels that are jittered together, and how.
        sigmas_px: The standard deviation of each cell's fluorescence blur.
    """

    effects: np.ndarray
    jitters: dict[str, list[tuple[slice, Jitter]]]
    sigmas_px: np.ndarray


class Augmenter:
    """Turns uint8 cells (batch, h, w, channels) into standardised floats (batch, channels, side, side), channels last.

    Args:
        modalities: The channel counts of `brightfield`, `fluorescence` or both, in the order of the pixels.
        mean: Each channel's mean, in 0–255.
        std: Each channel's standard deviation, in 0–255.
        side_px: The side of the result.
        colour_jitter: Whether to jitter colours. Blurs, posterisation and solarisation apply either way.
        misalign_px: Moves the modalities this many stored pixels apart, along a random axis and sign.
        max_misalign_px: The largest displacement that this one is compared with. Half of it is set aside at each edge
            of a cell, so every displacement has the same field of view, and shows real pixels only.
        misalign_training: Whether `train` displaces too, or only `evaluate`.
    """

    def __init__(
        self,
        modalities: Mapping[str, int],
        mean: Tensor,
        std: Tensor,
        side_px: int = 224,
        *,
        colour_jitter: bool = True,
        misalign_px: int = 0,
        max_misalign_px: int = 0,
        misalign_training: bool = True,
    ) -> None:
        if not modalities.keys() <= {"brightfield", "fluorescence"}:
            raise ValueError(f"The modalities are brightfield and fluorescence, not {', '.join(modalities)}.")
        if not 0 <= misalign_px <= max_misalign_px:
            raise ValueError(f"misalign_px is {misalign_px}, but must be from 0 to max_misalign_px, {max_misalign_px}.")
        self.modalities = dict(modalities)
        self.side_px = side_px
        self.colour_jitter = colour_jitter
        self.misalign_px = misalign_px
        self._training_misalign_px = misalign_px if misalign_training else 0
        self.margin_px = (max_misalign_px + 1) // 2
        self.mean = mean.float().view(-1, 1, 1)
        # A channel that never varies, such as an unused filter's, must not be divided by zero.
        self.std = std.float().where(std > 0, 1).view(-1, 1, 1)

    def train(self, pixels: Tensor, generator: np.random.Generator) -> Tensor:
        """Returns a training batch with random colour changes, flips and crops."""
        return self.render(pixels, *self.draw(pixels, generator))

    def flip(self, pixels: Tensor, generator: np.random.Generator) -> Tensor:
        """Returns a training batch with random flips only, which are mild enough for a short training."""
        sizes_px = np.tile(self._field_px(pixels), (len(pixels), 1))
        corners_px = self._displace(np.zeros_like(sizes_px), self._training_misalign_px, generator)
        return self.render(pixels, Crops(corners_px, sizes_px, generator.random(len(pixels)) < 0.5))

    def evaluate(self, pixels: Tensor, generator: np.random.Generator) -> Tensor:
        """Returns a batch that is only resized and standardised. The generator matters only for misalignment."""
        sizes_px = np.tile(self._field_px(pixels), (len(pixels), 1))
        corners_px = self._displace(np.zeros_like(sizes_px), self.misalign_px, generator)
        return self.render(pixels, Crops(corners_px, sizes_px, np.zeros(len(pixels), bool)))

    def draw(self, pixels: Tensor, generator: np.random.Generator) -> tuple[Crops, ColourChanges]:
        """Draws the random crops and colour changes of a training batch."""
        count = len(pixels)
        corners_px, sizes_px = draw_crops(count, self._field_px(pixels), generator)
        displaced_px = self._displace(corners_px, self._training_misalign_px, generator)
        crops = Crops(displaced_px, sizes_px, generator.random(count) < 0.5)
        effects = generator.choice(list(_EFFECTS), count, p=list(_EFFECTS.values()))
        sigmas_px = generator.uniform(*_FLUORESCENCE_SIGMAS_PX, count).astype(np.float32)
        jitters = {name: self._draw_jitters(name, count, generator) for name in self.modalities}
        return crops, ColourChanges(effects, jitters, sigmas_px)

    def render(self, pixels: Tensor, crops: Crops, colours: ColourChanges | None = None) -> Tensor:
        """Applies crops and any colour changes to a batch, and resizes and standardises it."""
        count, height, width, channels = pixels.shape
        result = pixels.new_empty((count, self.side_px, self.side_px, channels), dtype=torch.float32)
        result = result.permute(0, 3, 1, 2)
        step = max(1, _CPU_CHUNK_PIXELS // (height * width) if pixels.is_cpu else count)
        channel_counts = list(self.modalities.values())
        for name, stored, target, mean, std in zip(
            self.modalities,
            pixels.permute(0, 3, 1, 2).split(channel_counts, 1),
            result.split(channel_counts, 1),
            self.mean.to(pixels.device).split(channel_counts),
            self.std.to(pixels.device).split(channel_counts),
            strict=True,
        ):
            vertical = self._taps(name, 0, pixels, crops, colours)
            horizontal = self._taps(name, 1, pixels, crops, colours)
            for first in range(0, count, step):
                samples = slice(first, first + step)
                images = stored[samples].contiguous().float()
                if colours:
                    _recolour(images, name, colours, samples)
                down = [taps.of(samples) for taps in vertical]
                across = [taps.of(samples) for taps in horizontal]
                target[samples] = resample(images, down, across).sub_(mean).div_(std)
        return result

    def _field_px(self, pixels: Tensor) -> np.ndarray:
        """Returns the (height, width) of a cell without the margins that are set aside for misalignment."""
        size_px = np.array(pixels.shape[1:3])
        if size_px.min() < 4 * self.margin_px:
            raise InputError(
                f"Cells of {size_px.min()} px are too small to be misaligned by {2 * self.margin_px} px. "
                f"Keep every displacement within {size_px.min() // 4 * 2} px."
            )
        return size_px - 2 * self.margin_px

    def _displace(self, corners_px: np.ndarray, by_px: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns each modality's crop corners, with two modalities moved `by_px` apart, half the way each.

        Directions are drawn even at 0 px, so that later draws stay the same.
        """
        directions = generator.choice([(0, 1), (0, -1), (1, 0), (-1, 0)], len(corners_px))
        steps_px = [-(by_px // 2), by_px - by_px // 2] if len(self.modalities) == 2 else [0]
        return {
            name: corners_px + self.margin_px + step_px * directions
            for name, step_px in zip(self.modalities, steps_px, strict=True)
        }

    def _draw_jitters(self, name: str, count: int, generator: np.random.Generator) -> list[tuple[slice, Jitter]]:
        """Draws a modality's jitters: one for all of brightfield, or one for each fluorescence channel."""
        channels = self.modalities[name]
        if not self.colour_jitter:
            return []
        if name == "brightfield":
            # Only RGB has a saturation and a hue.
            strengths = _BRIGHTFIELD_JITTER if channels == 3 else _BRIGHTFIELD_JITTER[:2]
            return [(slice(None), draw_jitter(count, strengths, generator))]
        return [
            (slice(channel, channel + 1), draw_jitter(count, _FLUORESCENCE_JITTER, generator))
            for channel in range(channels)
        ]

    def _taps(self, name: str, axis: int, pixels: Tensor, crops: Crops, colours: ColourChanges | None) -> list[Taps]:
        """Returns the resampling steps of one modality along one axis: any blur, and then the crop, flip and resize."""
        length_px = pixels.shape[1 + axis]
        start_px = torch.as_tensor(crops.corners_px[name][:, axis], device=pixels.device)
        size_px = torch.as_tensor(crops.sizes_px[:, axis], device=pixels.device)
        flipped = torch.as_tensor(crops.flipped & (axis == 1), device=pixels.device)
        taps = [resize_taps(start_px, size_px, flipped, self.side_px, length_px)]
        if colours and name == "fluorescence":
            taps.insert(0, blur_taps(torch.as_tensor(colours.sigmas_px, device=pixels.device), length_px))
        return taps


def mixup(pixels: Tensor, generator: np.random.Generator, alpha: float = 0.8) -> tuple[Tensor, Tensor, float]:
    """Blends each image with another of its batch. With `alpha` 0, nothing is blended.

    Returns:
        The blend, a permutation and a weight, for the loss weight·L(labels) + (1 − weight)·L(labels[permutation]).
    """
    weight = float(generator.beta(alpha, alpha)) if alpha else 1.0
    permutation = torch.as_tensor(generator.permutation(len(pixels)), device=pixels.device)
    return pixels[permutation].lerp_(pixels, weight), permutation, weight


def _recolour(images: Tensor, name: str, colours: ColourChanges, samples: slice) -> None:
    """Applies the colour changes of some samples to their images of one modality, in place."""
    if name == "brightfield":
        for effect, change in (("posterise", posterise), ("blur", _blur_brightfield), ("solarise", solarise)):
            change_some(images, colours.effects[samples] == effect, change)
    for channels, drawn in colours.jitters[name]:
        jitter(images[:, channels], drawn.of(samples))


def _blur_brightfield(images: Tensor) -> None:
    sigmas_px = images.new_full((len(images),), _BRIGHTFIELD_SIGMA_PX)
    height, width = images.shape[2:]
    images.copy_(resample(images, [blur_taps(sigmas_px, height)], [blur_taps(sigmas_px, width)]))
