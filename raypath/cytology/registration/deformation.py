"""Bends one section onto another, in order to score a pose and to measure the error of a rigid map."""

from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np

from raypath.cytology.registration.edges import Edges, pixel_grid
from raypath.cytology.registration.geometry import fit_similarity

_CELL_PX = 4  # shifts and scores are kept on a grid of square cells this wide
_REACH_PX = 2
_OFFSETS = np.array(list(product(range(-_REACH_PX, _REACH_PX + 1), repeat=2)))
_SOFTNESS = 0.1  # the soft maximum's temperature, as a share of the range of a window's scores
_WINDOW_SIGMA = 0.1  # the standard deviation of a window, as a share of the section's side
_TINY = 1e-9


@dataclass(frozen=True)
class Warp:
    """A smooth map from the small image to the large one: local shifts, and then a pose.

    Attributes:
        pose: 3×3, between the original images.
        polarity: 1 if what is bright in one image is mostly bright in the other, or else -1.
        shifts: (rows, columns, 2) on a grid over the small specimen, in the small image's pixels.
    """

    pose: np.ndarray
    polarity: int
    shifts: np.ndarray | None = None


class SectionPair:
    """The edges of two sections at one resolution, at which the smaller has a side of `side_px`.

    `cell_centres` holds the (x, y) of each cell of the grid over the small section, in its original image's pixels.
    """

    def __init__(self, small: Edges, large: Edges, side_px: float) -> None:
        self.small, self.large = small, large
        self.side_px = side_px
        self._size_px = small.covered.shape[::-1]
        self._size_cells = tuple(max(1, side // _CELL_PX) for side in self._size_px)
        self._pixel_grid = pixel_grid(*small.covered.shape)
        self._zoom = float(small.from_original[0, 0])
        self._to_original = np.linalg.inv(small.from_original)
        self.cell_centres = cv2.transform(self._pooled(self._pixel_grid), self._to_original[:2]).reshape(-1, 2)

    def _pooled(self, image: np.ndarray) -> np.ndarray:
        """Returns the mean of an image over each cell."""
        return cv2.resize(image, self._size_cells, interpolation=cv2.INTER_AREA)

    def _windowed(self, cells: np.ndarray) -> np.ndarray:
        """Returns the Gaussian-weighted mean of the window around each cell."""
        return cv2.GaussianBlur(cells, (0, 0), _WINDOW_SIGMA * self.side_px / _CELL_PX, borderType=cv2.BORDER_CONSTANT)

    def shifts(self, warp: Warp) -> np.ndarray:
        """Returns the warp's shifts, resampled to this resolution's cells."""
        if warp.shifts is None:
            return np.zeros((*self._size_cells[::-1], 2), np.float32)
        return cv2.resize(warp.shifts, self._size_cells)

    def _warped_large(self, warp: Warp) -> np.ndarray:
        """Returns the large section's edge directions at the small section's pixels, as four real planes."""
        places = self._pixel_grid + self._zoom * cv2.resize(self.shifts(warp), self._size_px)
        directions = self.large.directions_at(self.large.from_original @ warp.pose @ self._to_original, places)
        directions[..., 0] *= warp.polarity
        return directions.view(np.float32)

    def _agreement_with(self, warped_large: np.ndarray) -> np.ndarray:
        """Returns the mean dot product of the two sections' edge directions in each cell."""
        products = cv2.multiply(self.small.directions.view(np.float32), warped_large)
        return self._pooled(cv2.transform(products, np.ones((1, 4))))

    def agreement(self, warp: Warp) -> np.ndarray:
        """Returns how well the edges agree in each cell (rows, columns): about 0 by chance, and at most 2."""
        return self._agreement_with(self._warped_large(warp))

    def total_agreement(self, warp: Warp) -> float:
        """Returns the agreement summed over all cells."""
        return float(self.agreement(warp).sum())

    def agreement_of_tiles(self, warp: Warp, across: int) -> np.ndarray:
        """Returns the agreement summed over each square tile, of which `across` span the section's side."""
        cells = self.agreement(warp)
        step = max(1, round(self.side_px / across / _CELL_PX))
        bands = np.add.reduceat(cells, np.arange(0, cells.shape[0], step), axis=0)
        return np.add.reduceat(bands, np.arange(0, cells.shape[1], step), axis=1).ravel()

    def improved(self, warp: Warp) -> Warp:
        """Returns the warp after moving every window of the section by up to two pixels, to where it matches best."""
        width, height = self._size_px
        warped_large = np.pad(self._warped_large(warp), ((_REACH_PX, _REACH_PX), (_REACH_PX, _REACH_PX), (0, 0)))
        scores = np.dstack(
            [self._agreement_with(warped_large[y : y + height, x : x + width]) for x, y in _OFFSETS + _REACH_PX]
        )
        scores = self._windowed(scores)
        # A soft maximum falls between pixels, and does not move a window along a straight edge.
        contrast = np.ptp(scores, axis=2, keepdims=True) + _TINY
        votes = np.exp((scores - scores.max(2, keepdims=True)) / (_SOFTNESS * contrast))
        steps = votes @ _OFFSETS.astype(np.float32) / votes.sum(2, keepdims=True)
        shifts = self.shifts(warp) + steps / self._zoom

        # The rigid part of the shifts moves into the pose.
        weights = (scores.max(2).clip(0) * contrast[..., 0]) + _TINY
        targets = self.cell_centres + shifts.reshape(-1, 2)
        common = fit_similarity(self.cell_centres, targets, weights.ravel(), zoom=1)
        shifts = (cv2.transform(targets[None], np.linalg.inv(common)[:2]) - self.cell_centres).reshape(shifts.shape)
        # Windows with nothing to match take the shifts of their neighbours.
        trust = (weights / (weights + 0.1 * np.average(weights, weights=weights)))[..., None]
        shifts = trust * shifts + (1 - trust) * self._windowed(trust * shifts)
        return replace(warp, pose=warp.pose @ common, shifts=shifts.astype(np.float32))

    def match_weights(self, warp: Warp) -> np.ndarray:
        """Returns a weight for each of `cell_centres`: how well the tissue around that cell matches."""
        covered = self._pooled(self.small.covered.astype(np.float32))
        return (covered * self._windowed(self.agreement(warp)).clip(0)).ravel() + _TINY
