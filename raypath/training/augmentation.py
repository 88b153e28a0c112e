"""From stored cells to a network's input: whole batches on their device, with each cell's own random draw."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypath.errors import InputError
from raypath.training.colour import Jitter, change_some, draw_jitter, jitter, posterise, solarise
from raypath.training.geometry import Taps, blur_taps, draw_crops, resample, resize_taps

# Posterisation and solarisation are each chosen at 0.4, and then fire half the time.
_EFFECTS = {"posterise": 0.2, "blur": 0.2, "solarise": 0.2, "none": 0.4}
_BRIGHTFIELD_JITTER, _BRIGHTFIELD_SIGMA_PX = (0.5, 0.2, 0.2, 0.2), 1.5
_FLUORESCENCE_JITTER, _FLUORESCENCE_SIGMAS_PX = (0.8, 0.8), (0.3, 3.2)
# A CPU works through a batch a few cells at a time, so that they stay in its cache.
_CPU_CHUNK_PIXELS = 256 * 256


class Views(NamedTuple):
    """What is seen of each cell: a corner (y, x) for each modality, a size (height, width) and a flip for all."""

    corners_px: dict[str, np.ndarray]
    sizes_px: np.ndarray
    flipped: np.ndarray


class Looks(NamedTuple):
    """How each cell's colours change.

    Attributes:
        effects: The name of brightfield's effect.
        jitters: For each modality, the channels that are jittered together, and how.
        sigmas_px: Fluorescence's blur.
    """

    effects: np.ndarray
    jitters: dict[str, list[tuple[slice, Jitter]]]
    sigmas_px: np.ndarray


class Augmenter:
    """Turns uint8 cells (batch, h, w, channels) into standardised floats (batch, channels, side, side), channels last.

    Args:
        modalities: The channel counts of `brightfield`, `fluorescence` or both, in the order of the pixels.
        mean: Of each channel, in 0–255.
        std: Likewise.
        side_px: The side of the result.
        colour_jitter: Off, only the jitter is left out: blurs, posterisation and solarisation remain.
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
        self.modalities, self.side_px, self.colour_jitter = dict(modalities), side_px, colour_jitter
        self.misalign_px, self.misalign_training = misalign_px, misalign_training
        self.margin_px = (max_misalign_px + 1) // 2
        # A channel that never varies, such as an unused filter's, must not be divided by zero.
        self.mean, self.std = mean.float().view(-1, 1, 1), std.float().where(std > 0, 1).view(-1, 1, 1)

    def train(self, pixels: Tensor, generator: np.random.Generator) -> Tensor:
        """Changes colours, flips and crops."""
        return self.render(pixels, *self.draw(pixels, generator))

    def flip(self, pixels: Tensor, generator: np.random.Generator) -> Tensor:
        """Only flips, which a short training can learn through."""
        sizes_px = np.tile(self._field_px(pixels), (len(pixels), 1))
        corners_px = self._displace(np.zeros_like(sizes_px), self.misalign_px * self.misalign_training, generator)
        return self.render(pixels, Views(corners_px, sizes_px, generator.random(len(pixels)) < 0.5))

    def evaluate(self, pixels: Tensor, generator: np.random.Generator) -> Tensor:
        """Only resizes and standardises. The generator matters only to misalignment."""
        sizes_px = np.tile(self._field_px(pixels), (len(pixels), 1))
        corners_px = self._displace(np.zeros_like(sizes_px), self.misalign_px, generator)
        return self.render(pixels, Views(corners_px, sizes_px, np.zeros(len(pixels), bool)))

    def draw(self, pixels: Tensor, generator: np.random.Generator) -> tuple[Views, Looks]:
        """All that is random about a training batch."""
        count = len(pixels)
        corners_px, sizes_px = draw_crops(count, self._field_px(pixels), generator)
        displaced_px = self._displace(corners_px, self.misalign_px if self.misalign_training else 0, generator)
        views = Views(displaced_px, sizes_px, generator.random(count) < 0.5)
        effects = generator.choice(list(_EFFECTS), count, p=list(_EFFECTS.values()))
        sigmas_px = generator.uniform(*_FLUORESCENCE_SIGMAS_PX, count).astype(np.float32)
        jitters = {name: self._draw_jitters(name, count, generator) for name in self.modalities}
        return views, Looks(effects, jitters, sigmas_px)

    def render(self, pixels: Tensor, views: Views, looks: Looks | None = None) -> Tensor:
        """Carries out a draw."""
        count, height, width, channels = pixels.shape
        result = pixels.new_empty((count, self.side_px, self.side_px, channels), dtype=torch.float32)
        result = result.permute(0, 3, 1, 2)
        step = max(1, _CPU_CHUNK_PIXELS // (height * width) if pixels.is_cpu else count)
        counts = list(self.modalities.values())
        for name, stored, target, mean, std in zip(
            self.modalities,
            pixels.permute(0, 3, 1, 2).split(counts, 1),
            result.split(counts, 1),
            self.mean.to(pixels.device).split(counts),
            self.std.to(pixels.device).split(counts),
            strict=True,
        ):
            axes = [self._taps(name, axis, pixels, views, looks) for axis in (0, 1)]
            for samples in (slice(first, first + step) for first in range(0, count, step)):
                images = stored[samples].contiguous().float()
                if looks:
                    _recolour(images, name, looks, samples)
                down, across = ([taps.of(samples) for taps in axis] for axis in axes)
                target[samples] = resample(images, down, across).sub_(mean).div_(std)
        return result

    def _field_px(self, pixels: Tensor) -> np.ndarray:
        size_px = np.array(pixels.shape[1:3])
        if size_px.min() < 4 * self.margin_px:
            raise InputError(
                f"Cells of {size_px.min()} px are too small to be misaligned by {2 * self.margin_px} px. "
                f"Keep every displacement within {size_px.min() // 4 * 2} px."
            )
        return size_px - 2 * self.margin_px

    def _displace(self, corners_px: np.ndarray, by_px: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """Each modality goes half the way. Directions are drawn even at 0 px, so that later draws stay the same."""
        directions = generator.choice([(0, 1), (0, -1), (1, 0), (-1, 0)], len(corners_px))
        steps_px = [-(by_px // 2), by_px - by_px // 2] if len(self.modalities) == 2 else [0]
        return {
            name: corners_px + self.margin_px + step_px * directions
            for name, step_px in zip(self.modalities, steps_px, strict=True)
        }

    def _draw_jitters(self, name: str, count: int, generator: np.random.Generator) -> list[tuple[slice, Jitter]]:
        channels = self.modalities[name]
        if not self.colour_jitter:
            return []
        if name == "brightfield":
            return [(slice(None), draw_jitter(count, _BRIGHTFIELD_JITTER[: 4 if channels == 3 else 2], generator))]
        return [(slice(one, one + 1), draw_jitter(count, _FLUORESCENCE_JITTER, generator)) for one in range(channels)]

    def _taps(self, name: str, axis: int, pixels: Tensor, views: Views, looks: Looks | None) -> list[Taps]:
        """All that happens to a modality along one axis once its colours are set."""
        length_px = pixels.shape[1 + axis]
        spans = (views.corners_px[name][:, axis], views.sizes_px[:, axis], views.flipped & (axis == 1))
        start_px, size_px, flipped = (torch.as_tensor(each, device=pixels.device) for each in spans)
        taps = [resize_taps(start_px, size_px, flipped, self.side_px, length_px)]
        if looks and name == "fluorescence":
            taps.insert(0, blur_taps(torch.as_tensor(looks.sigmas_px, device=pixels.device), length_px))
        return taps


def mixup(pixels: Tensor, generator: np.random.Generator, alpha: float = 0.8) -> tuple[Tensor, Tensor, float]:
    """Blends each image with another of its batch. With `alpha` 0, nothing is blended.

    Returns:
        The blend, a permutation and a weight, for the loss weight·L(labels) + (1 − weight)·L(labels[permutation]).
    """
    weight = float(generator.beta(alpha, alpha)) if alpha else 1.0
    permutation = torch.as_tensor(generator.permutation(len(pixels)), device=pixels.device)
    return pixels[permutation].lerp_(pixels, weight), permutation, weight


def _recolour(images: Tensor, name: str, looks: Looks, samples: slice) -> None:
    if name == "brightfield":
        for effect, change in (("posterise", posterise), ("blur", _soften), ("solarise", solarise)):
            change_some(images, looks.effects[samples] == effect, change)
    for channels, drawn in looks.jitters[name]:
        jitter(images[:, channels], drawn.of(samples))


def _soften(images: Tensor) -> None:
    sigmas_px = images.new_full((len(images),), _BRIGHTFIELD_SIGMA_PX)
    down, across = ([blur_taps(sigmas_px, length_px)] for length_px in images.shape[2:])
    images.copy_(resample(images, down, across))
