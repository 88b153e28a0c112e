"""Finds the sharpest focal plane of each cell."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

_SIDES_PER_SIGMA = 8  # 32 px in a patch of 256
_SECOND_DIFFERENCE = np.array([[-1, 2, -1]], np.float32)


class Focused(NamedTuple):
    """Each cell's sharpest plane, with its focus score and pixels in that plane."""

    planes: np.ndarray
    scores: np.ndarray
    pixels: np.ndarray


def focus_scores(patches: np.ndarray) -> np.ndarray:
    """Returns the modified Laplacian of each patch (cells, side, side, channels), weighted towards its centre."""
    weights = _weights(patches.shape[1])
    to_grey = np.full(patches.shape[3], 1 / patches.shape[3], np.float32)
    scores = []
    for patch in patches:
        grey = patch.astype(np.float32) @ to_grey
        across, down = (np.abs(cv2.filter2D(grey, -1, kernel)) for kernel in (_SECOND_DIFFERENCE, _SECOND_DIFFERENCE.T))
        scores.append(weights @ (across + down) @ weights)
    return np.array(scores, np.float32)


def best_focus(planes: Iterable[np.ndarray]) -> Focused:
    """Returns each cell's sharpest plane, given the same cells' patches from each plane in turn.

    Only the sharpest patches so far are held in memory.
    """
    for plane, patches in enumerate(planes):
        scores = focus_scores(patches)
        if plane == 0:
            best = Focused(np.zeros(len(patches), np.int16), scores, patches.copy())
        sharper = scores > best.scores
        best.planes[sharper] = plane
        best.scores[sharper] = scores[sharper]
        best.pixels[sharper] = patches[sharper]
    return best


@lru_cache
def _weights(side_px: int) -> np.ndarray:
    """Returns Gaussian weights along one side of a patch."""
    return cv2.getGaussianKernel(side_px, side_px / _SIDES_PER_SIGMA, cv2.CV_32F)[:, 0]
