"""An image at one of the resolutions that alignment works on, and the labels by which its pixels are compared."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from raypath.cytology.palette import Palette
from raypath.cytology.registration.geometry import shrinking

TONES = 3
# Detail is the band between two Gaussian blurs: finer is noise, and coarser is shading.
_GRAIN_PX = 0.7
_SHADING_PX = 2
_SAMPLED_PIXELS = 50_000
_TINY = 1e-6
_FLAT_POWER = 0.1  # a floor on local power, as a share of the mean, so that noise in flat areas is not amplified


@dataclass(frozen=True)
class Level:
    """An image's channels, `shrink` times smaller than the original."""

    channels: list[np.ndarray]
    shrink: float

    @classmethod
    def of(cls, pixels: np.ndarray, shrink: float) -> "Level":
        """Shrinks pixels (height, width, channels) of any type, and puts every channel on a common scale."""
        block = max(1, min(int(shrink), *pixels.shape[:2]))
        channels = (_normalised(_block_means(channel, block)) for channel in np.moveaxis(pixels, -1, 0))
        return cls([_zoomed(channel, block / shrink) for channel in channels], shrink)

    def halved(self) -> "Level":
        """Returns this level at half the resolution."""
        return Level([_zoomed(channel, 0.5) for channel in self.channels], 2 * self.shrink)

    @property
    def from_original(self) -> np.ndarray:
        """The 3×3 map from the original image's pixels to this level's."""
        return shrinking(self.shrink)

    @property
    def size_px(self) -> np.ndarray:
        """The width and height."""
        return np.array(self.channels[0].shape[::-1])

    @cached_property
    def detail(self) -> np.ndarray:
        """The image (height, width, channels) without shading, and with strong edges such as an outline toned down."""
        bands = [_blurred(channel, _GRAIN_PX) - _blurred(channel, _SHADING_PX) for channel in self.channels]
        power = np.square(bands).sum(0)
        contrast = np.sqrt(_blurred(power, _SHADING_PX) + _FLAT_POWER * power.mean() + _TINY)
        return np.dstack([band / contrast for band in bands])

    @cached_property
    def centre_of_detail(self) -> np.ndarray:
        """The centroid (x, y) of the detail, which is taken as the middle of the specimen."""
        weights = (self.detail**2).sum(2) + _TINY
        profiles = weights.sum(0), weights.sum(1)
        return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])

    @cached_property
    def labels(self) -> np.ndarray:
        """Each pixel's label in a palette that is fitted to this level."""
        values = np.dstack(self.channels)
        pixels = np.rint((values - values.min()) * (255 / (np.ptp(values) + _TINY))).astype(np.uint8)
        return Palette.fit(pixels)(pixels)

    @cached_property
    def tones(self) -> np.ndarray:
        """Each pixel's label as low, flat or high in the detail's first principal component.

        There are only three, because the cost of a search grows with the square of the number of labels.
        """
        vectors = self.detail.reshape(-1, len(self.channels))
        main = self.detail @ np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -1]
        return np.digitize(main, np.array([-0.5, 0.5]) * main.std()).astype(np.uint8)


def _zoomed(image: np.ndarray, zoom: float) -> np.ndarray:
    return cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)


def _blurred(image: np.ndarray, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma_px)


def _block_means(channel: np.ndarray, block: int) -> np.ndarray:
    """Returns the mean of each square of `block` × `block` pixels. A mean that is not finite becomes 0."""
    height, width = np.array(channel.shape) // block
    blocks = channel[: height * block, : width * block].reshape(height, block, width, block)
    return np.nan_to_num(blocks.mean((1, 3), dtype=np.float32), copy=False, posinf=0, neginf=0)


def _normalised(channel: np.ndarray) -> np.ndarray:
    """Centres and scales a channel, logarithmically beyond its usual range so that a bright speck counts for little."""
    sample = channel.flat[np.random.default_rng(0).integers(channel.size, size=_SAMPLED_PIXELS)]
    middle = np.median(sample)
    spread = np.quantile(abs(sample - middle), 0.95) or np.ptp(channel) or 1
    return np.arcsinh((channel - middle) / np.float32(spread))
