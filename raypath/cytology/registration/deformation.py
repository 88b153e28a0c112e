"""Bending one section onto another, to judge a pose by and to measure how far a rigid map is off."""

from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np

from raypath.cytology.registration.edges import Edges, pixel_grid
from raypath.cytology.registration.geometry import fit_similarity

_CELL_PX = 4
_REACH_PX = 2
_OFFSETS = np.array(list(product(range(-_REACH_PX, _REACH_PX + 1), repeat=2)))
_SOFTNESS = 0.1  # of the range of a window's scores
_WINDOW = 0.1  # the standard deviation of a window, as a share of the section's side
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


class Sections:
    """The edges of two sections at one resolution, at which the smaller has a side of `side_px`."""

    def __init__(self, small: Edges, large: Edges, side_px: float) -> None:
        self.small, self.large, self.side_px = small, large, side_px
        self._size_px = small.covered.shape[::-1]
        self._cells = tuple(max(1, side // _CELL_PX) for side in self._size_px)
        self._grid = pixel_grid(*small.covered.shape)
        self._zoom = float(small.from_original[0, 0])
        self._to_original = np.linalg.inv(small.from_original)
        self.places = cv2.transform(self._pooled(self._grid), self._to_original[:2]).reshape(-1, 2)

    def _pooled(self, image: np.ndarray) -> np.ndarray:
        return cv2.resize(image, self._cells, interpolation=cv2.INTER_AREA)

    def _windowed(self, cells: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(cells, (0, 0), _WINDOW * self.side_px / _CELL_PX, borderType=cv2.BORDER_CONSTANT)

    def shifts(self, warp: Warp) -> np.ndarray:
        """The warp's shifts at this resolution's cells."""
        if warp.shifts is None:
            return np.zeros((*self._cells[::-1], 2), np.float32)
        return cv2.resize(warp.shifts, self._cells)

    def _partner(self, warp: Warp) -> np.ndarray:
        """The large section's edges on the small one's pixels, as four real planes."""
        places = self._grid + self._zoom * cv2.resize(self.shifts(warp), self._size_px)
        directions = self.large.seen_through(self.large.from_original @ warp.pose @ self._to_original, places)
        directions[..., 0] *= warp.polarity
        return directions.view(np.float32)

    def _likeness(self, partner: np.ndarray) -> np.ndarray:
        products = cv2.multiply(self.small.directions.view(np.float32), partner)
        return self._pooled(cv2.transform(products, np.ones((1, 4))))

    def likeness(self, warp: Warp) -> np.ndarray:
        """How well the edges agree in each cell (rows, columns): about 0 by chance, and at most 2."""
        return self._likeness(self._partner(warp))

    def total_likeness(self, warp: Warp) -> float:
        """The likeness of all cells together."""
        return float(self.likeness(warp).sum())

    def likeness_of_tiles(self, warp: Warp, across: int) -> np.ndarray:
        """The likeness summed over square tiles, of which `across` span the section's side."""
        cells, step = self.likeness(warp), max(1, round(self.side_px / across / _CELL_PX))
        bands = np.add.reduceat(cells, np.arange(0, cells.shape[0], step), axis=0)
        return np.add.reduceat(bands, np.arange(0, cells.shape[1], step), axis=1).ravel()

    def improved(self, warp: Warp) -> Warp:
        """Moves every window of the section by up to two pixels, to where it matches best."""
        width, height = self._size_px
        partner = np.pad(self._partner(warp), ((_REACH_PX, _REACH_PX), (_REACH_PX, _REACH_PX), (0, 0)))
        scores = np.dstack([self._likeness(partner[y : y + height, x : x + width]) for x, y in _OFFSETS + _REACH_PX])
        scores = self._windowed(scores)
        # A soft maximum falls between pixels, and does not move a window along a straight edge.
        contrast = np.ptp(scores, axis=2, keepdims=True) + _TINY
        votes = np.exp((scores - scores.max(2, keepdims=True)) / (_SOFTNESS * contrast))
        steps = votes @ _OFFSETS.astype(np.float32) / votes.sum(2, keepdims=True)
        shifts = self.shifts(warp) + steps / self._zoom

        # Windows with nothing to match follow their neighbours, and the pose takes over what all have in common.
        weights = (scores.max(2).clip(0) * contrast[..., 0]) + _TINY
        targets = self.places + shifts.reshape(-1, 2)
        common = fit_similarity(self.places, targets, weights.ravel(), zoom=1)
        shifts = (cv2.transform(targets[None], np.linalg.inv(common)[:2]) - self.places).reshape(shifts.shape)
        trust = (weights / (weights + 0.1 * np.average(weights, weights=weights)))[..., None]
        shifts = trust * shifts + (1 - trust) * self._windowed(trust * shifts)
        return replace(warp, pose=warp.pose @ common, shifts=shifts.astype(np.float32))

    def matched(self, warp: Warp) -> np.ndarray:
        """A weight for each of `places`: how well the tissue about it matches."""
        covered = self._pooled(self.small.covered.astype(np.float32))
        return (covered * self._windowed(self.likeness(warp)).clip(0)).ravel() + _TINY
