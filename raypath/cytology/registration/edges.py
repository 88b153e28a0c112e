"""Finds a specimen in an image, and describes its edges in a form that does not depend on the stain."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from raypath.cytology.registration.geometry import shift
from raypath.cytology.registration.levels import Level

_BLUR_PX = 1.0
_THUMBNAIL_SIDE_PX = 256
_FAINTEST_EDGE = 0.08  # as a share of the 99th percentile of edge strength
_GAP_PX = 7  # narrower gaps between edges count as tissue
_STRAY_SHARE = 0.005  # the share of tissue ignored on each side of the crop, so that specks do not widen it
_MARGIN = 0.1  # of the specimen's side
_TINY = 1e-12


@dataclass(frozen=True)
class Specimen:
    """The part of an image that is not bare glass, in the image's pixels.

    Attributes:
        pixels: The image (height, width, channels), cropped to the specimen and a margin.
        corner: Where the crop starts, (x, y).
        side_px: The side of a square with the specimen's area.
    """

    pixels: np.ndarray
    corner: np.ndarray
    side_px: float

    @classmethod
    def of(cls, image: np.ndarray) -> "Specimen | None":
        """Finds the specimen by its edges, whatever the colour of the glass. Returns None for a blank image."""
        shrink = max(1.0, np.sqrt(image.shape[0] * image.shape[1]) / _THUMBNAIL_SIDE_PX)
        covered = _tissue_mask(_gradients(Level.of(image, shrink)))
        if not covered.any():
            return None
        side_px = shrink * np.sqrt(covered.sum())
        first, last = shrink * np.quantile(np.argwhere(covered), [_STRAY_SHARE, 1 - _STRAY_SHARE], axis=0)
        top, left = np.maximum(first - _MARGIN * side_px, 0).astype(int)
        bottom, right = np.ceil(last + shrink + _MARGIN * side_px).astype(int)
        return cls(image[top:bottom, left:right], np.array([left, top]), float(side_px))

    def edges(self, shrink: float) -> "Edges":
        """Returns the specimen's edges at a resolution `shrink` times lower than the image's."""
        level = Level.of(self.pixels, shrink)
        gradients = _gradients(level)
        power = np.square(abs(gradients)).mean(0)
        covered = _tissue_mask(gradients)
        # Edges much stronger than the median count alike, so that pen or an outline cannot outweigh the rest.
        median_power = np.median(power[covered]) if covered.any() else 0
        gradients /= np.sqrt(power + median_power + _TINY)
        directions = np.dstack([gradients.mean(0), np.square(gradients).mean(0)])
        return Edges(directions, covered, level.from_original @ shift(-self.corner))


@dataclass(frozen=True)
class Edges:
    """A specimen's edges at one resolution.

    Attributes:
        directions: Complex (height, width, 2), each at most 1 long. The first points to the brighter side. The second
            has twice that angle, so it is the same whichever side a stain makes brighter.
        covered: A mask (height, width) of the tissue.
        from_original: The 3×3 map from the original image's pixels to this resolution's.
    """

    directions: np.ndarray
    covered: np.ndarray
    from_original: np.ndarray

    @cached_property
    def points(self) -> np.ndarray:
        """The tissue's pixels as rows of (x, y, 1)."""
        rows, columns = np.nonzero(self.covered)
        return np.column_stack([columns, rows, np.ones(len(rows))])

    def directions_at(self, matrix: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Samples the directions at `matrix` times `places` (height, width, 2), in the frame of `places`.

        The matrix's rotation and mirroring are undone, so the result can be compared with directions in that frame.
        """
        planes = cv2.remap(self.directions.view(np.float32), cv2.transform(places, matrix[:2]), None, cv2.INTER_LINEAR)
        directions = planes.view(np.complex64)
        angle = np.arctan2(matrix[1, 0], matrix[0, 0])
        directions *= np.exp(-1j * angle * np.array([1, 2])).astype(np.complex64)
        return directions.conj() if np.linalg.det(matrix) < 0 else directions


def pixel_grid(height: int, width: int) -> np.ndarray:
    """Returns each pixel's (x, y), as float32 (height, width, 2)."""
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))


def _gradients(level: Level) -> np.ndarray:
    """Returns complex gradients (channels, height, width): the slope along x, plus i times the slope along y."""
    blurred = [cv2.GaussianBlur(channel, (0, 0), _BLUR_PX) for channel in level.channels]
    slopes = [cv2.Scharr(channel, -1, 1, 0) + 1j * cv2.Scharr(channel, -1, 0, 1) for channel in blurred]
    return np.array(slopes, np.complex64)


def _tissue_mask(gradients: np.ndarray) -> np.ndarray:
    """Returns a mask of the edges and the narrow gaps between them, which is taken to be the tissue."""
    strength = np.linalg.norm(gradients, axis=0)
    edges = strength > max(_FAINTEST_EDGE * np.quantile(strength, 0.99), 1e-3)
    return cv2.morphologyEx(edges.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((_GAP_PX, _GAP_PX), np.uint8)) > 0
