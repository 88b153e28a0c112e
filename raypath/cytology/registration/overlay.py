"""Draws two aligned images on top of each other, so that the alignment can be checked by eye."""

import cv2
import numpy as np
from numpy.typing import ArrayLike


def overlay(fixed: np.ndarray, moving: np.ndarray, matrix: ArrayLike) -> np.ndarray:
    """Returns the fixed image in magenta and the aligned moving image in green, as RGB uint8. Overlap is white."""
    magenta = _bright_on_black(fixed)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    green = cv2.warpAffine(_bright_on_black(moving), np.asarray(matrix, float), magenta.shape[::-1], flags=flags)
    return np.dstack([magenta, green, magenta])


def _bright_on_black(image: np.ndarray) -> np.ndarray:
    """Returns a grey uint8 image of the specimen, bright on black. An image with a bright border is inverted."""
    grey = np.nan_to_num(np.atleast_3d(image).mean(2, dtype=np.float32), posinf=0, neginf=0)
    low, high = np.quantile(grey, [0.005, 0.995])
    grey = np.clip((grey - low) / (high - low or 1), 0, 1)
    rim = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    if np.median(rim) > 0.5:
        grey = 1 - grey
    return np.rint(255 * grey).astype(np.uint8)
