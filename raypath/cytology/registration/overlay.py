"""A picture by which to judge an alignment."""

import cv2
import numpy as np
from numpy.typing import ArrayLike


def overlay(fixed: np.ndarray, moving: np.ndarray, matrix: ArrayLike) -> np.ndarray:
    """The fixed image in magenta and the moving one on it in green, as RGB uint8. What they share is white."""
    magenta = _glowing(fixed)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    green = cv2.warpAffine(_glowing(moving), np.asarray(matrix, float), magenta.shape[::-1], flags=flags)
    return np.dstack([magenta, green, magenta])


def _glowing(image: np.ndarray) -> np.ndarray:
    """The specimen bright on black, also if it was dark on white."""
    grey = np.nan_to_num(np.atleast_3d(image).mean(2, dtype=np.float32), posinf=0, neginf=0)
    low, high = np.quantile(grey, [0.005, 0.995])
    grey = np.clip((grey - low) / (high - low or 1), 0, 1)
    rim = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    return np.rint(255 * (1 - grey if np.median(rim) > 0.5 else grey)).astype(np.uint8)
