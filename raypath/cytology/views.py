"""Reads both scans of a pair on the one grid that cells are cut on.

The grid is the brightfield scan at the study's pixel size. A matrix (2, 3) takes x, y with pixel centres at whole
numbers, and a patch is named by its top left pixel.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from raypath.cytology.illumination import Illumination
from raypath.slides.scans import Scan

_MASK_STEP = 4
_MAX_UNSCANNED_SHARE = 0.01


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies a matrix to points (..., 2)."""
    return points @ matrix[:, :2].T + matrix[:, 2]


def compose(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the matrix that applies `first`, followed by `second`."""
    return second @ np.vstack([first, [0, 0, 1]])


def scaling_matrix(factor: float) -> np.ndarray:
    """Returns the matrix from an image to the same image with `factor` times the pixels a side."""
    return np.column_stack([factor * np.eye(2), np.full(2, (factor - 1) / 2)])


@dataclass(frozen=True)
class Sheet:
    """Part of one plane, in memory as uint8, the matrix from the grid to it, and a coarse mask of unscanned parts."""

    pixels: np.ndarray
    matrix: np.ndarray
    unscanned: "Sheet | None" = None

    def covers(self, corners: np.ndarray, side_px: int) -> np.ndarray:
        """Returns whether each patch was scanned, but for a few dead pixels."""
        if self.unscanned is None:
            return np.ones(len(corners), bool)
        return self.unscanned.cut(corners, side_px, _MASK_STEP).mean(axis=(1, 2, 3)) < _MAX_UNSCANNED_SHARE

    def cut(self, corners: np.ndarray, side_px: int, step: int = 1) -> np.ndarray:
        """Cuts patches (cells, side, side, channels) by bilinear interpolation, taking every `step`-th pixel."""
        patches = np.empty((len(corners), side_px // step, side_px // step, self.pixels.shape[2]), np.uint8)
        for patch, start in zip(patches, transform_points(self.matrix, corners), strict=True):
            matrix = np.column_stack([step * self.matrix[:, :2], start])
            cv2.warpAffine(self.pixels, matrix, patch.shape[:2], patch, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        return patches


@dataclass(frozen=True)
class View:
    """A scan, the matrix from the grid to its level 0 and, for fluorescence, its illumination."""

    scan: Scan
    matrix: np.ndarray
    illumination: Illumination | None = None

    @property
    def middle(self) -> int:
        """The index of the middle focal plane."""
        return self.scan.planes // 2

    def holds(self, corners: np.ndarray, side_px: int) -> np.ndarray:
        """Returns whether each patch lies wholly inside the scan."""
        points = self._outlines(corners, side_px)
        return np.all((points >= -0.5) & (points <= np.subtract(self.scan.size_px, 0.5)), axis=(1, 2))

    def load(self, plane: int, corners: np.ndarray, side_px: int) -> Sheet:
        """Reads as much of a plane as these patches need."""
        shrink = max(1, int(np.sqrt(abs(np.linalg.det(self.matrix[:, :2]))) + 0.05))
        points = self._outlines(corners, side_px).reshape(-1, 2) / shrink
        start = np.floor(points.min(0)).astype(int) - 1
        stop = np.ceil(points.max(0)).astype(int) + 2
        x, y, width, height = (np.concatenate([start, stop - start]) * shrink).tolist()
        pixels = self.scan.read((x, y, width, height), plane, shrink)
        matrix = compose(self.matrix, scaling_matrix(1 / shrink))
        unscanned = None
        matrix[:, 2] -= start
        if self.illumination:
            if self.illumination.glass_glows:
                blank = ~np.any(pixels[::_MASK_STEP, ::_MASK_STEP], axis=2, keepdims=True)
                unscanned = Sheet(np.asarray(blank, np.uint8), matrix / _MASK_STEP)
            pixels = self.illumination.correct(pixels, shrink, (x, y))
        elif pixels.dtype != np.uint8:
            white = 1 if pixels.dtype.kind == "f" else 2**self.scan.bit_depth - 1
            pixels = (pixels * np.float32(255 / white) + 0.5).clip(0, 255).astype(np.uint8)
        return Sheet(np.ascontiguousarray(pixels), matrix, unscanned)

    def _outlines(self, corners: np.ndarray, side_px: int) -> np.ndarray:
        """Returns the four corners of each patch in the scan's level 0 (cells, 4, 2)."""
        return transform_points(
            self.matrix, corners[:, None] + (side_px - 1) * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        )
