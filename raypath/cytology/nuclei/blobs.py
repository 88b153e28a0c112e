"""The detector that needs no training: a nucleus is an evenly dark spot with an edge on every side.

Folds, cell borders and overlaps are dark too, but have no edge in some direction. All sizes are in working pixels, of
which a typical nucleus spans about ten. Darkness is optical density, so the lamp and any cytoplasm cancel out.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from raypath.cytology.nuclei.fields import green
from raypath.cytology.nuclei.peaks import local_maxima, refined

# The offset stands for stray light, and keeps noise in nearly black clumps from looking like edges.
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 16) / (255 + 16))
_SIGMA_PX = 3.0
# Enlarged nuclei, which matter most, are sought again with every length this much longer.
_ENLARGED = 1.6
_MIN_BLOB_DENSITY = 0.008
_RAYS = 16
_WEAKEST_RAYS = 4
_RAY_STEPS = 11
_CORE_STEPS = 3
_EDGE_STEPS = 3
_UNEVENNESS_WEIGHT = 0.5
_PEAKS_AT_ONCE = 2**14  # OpenCV samples fewer than 2**15 rows


@dataclass(frozen=True)
class BlobDetector:
    """Finds dark blobs, and scores each by the fall in optical density across the weakest quarter of its outline."""

    min_score: float = 0.12

    def __call__(self, plane: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        density = cv2.LUT(green(plane), _DENSITY)
        sharp = _blurred(density, 0.8)
        narrow, middle, wide = (_blurred(density, _SIGMA_PX * _ENLARGED**power) for power in range(3))
        points, scores = [], []
        for blobs, scale in (narrow - middle, 1), (middle - wide, _ENLARGED):
            peaks = local_maxima(blobs, _MIN_BLOB_DENSITY, allowed)
            outlines = _outline_scores(_rays(sharp, peaks, scale))
            is_nucleus = outlines > self.min_score * scale  # a longer step also spans more of any gentle slope
            points.append(refined(blobs, peaks[is_nucleus]))
            scores.append(outlines[is_nucleus])
        return np.concatenate(points), np.concatenate(scores)


def _blurred(image: np.ndarray, sigma_px: float) -> np.ndarray:
    side_px = 2 * math.ceil(3 * sigma_px) + 1
    return cv2.GaussianBlur(image, (side_px, side_px), sigma_px)


def _rays(density: np.ndarray, peaks: np.ndarray, step_px: float) -> np.ndarray:
    """Returns the density at each step outwards from each peak (peaks, rays, steps)."""
    outwards = np.outer(np.exp(2j * np.pi * np.arange(_RAYS) / _RAYS), np.arange(_RAY_STEPS) * step_px).ravel()
    # Rounded to 1/32, positions are exact in float32 wherever the field starts.
    offsets = np.rint(np.column_stack([outwards.real, outwards.imag]) * 32).astype(np.float32) / 32
    rays = np.empty((len(peaks), len(offsets)), np.float32)
    for start in range(0, len(peaks), _PEAKS_AT_ONCE):
        batch = slice(start, start + _PEAKS_AT_ONCE)
        positions = peaks[batch, None].astype(np.float32) + offsets
        rays[batch] = cv2.remap(density, positions[..., 0], positions[..., 1], cv2.INTER_LINEAR)
    return rays.reshape(-1, _RAYS, _RAY_STEPS)


def _outline_scores(rays: np.ndarray) -> np.ndarray:
    """Scores each peak by its weakest edges, less a penalty for an uneven core."""
    core, outer = rays[..., :_CORE_STEPS], rays[..., _CORE_STEPS:]
    edges = (outer[..., :-_EDGE_STEPS] - outer[..., _EDGE_STEPS:]).max(axis=2)
    return np.sort(edges)[:, :_WEAKEST_RAYS].mean(axis=1) - _UNEVENNESS_WEIGHT * core.std(axis=(1, 2))
