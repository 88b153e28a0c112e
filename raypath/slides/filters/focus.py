"""Scores how sharp a tile is, whatever its stain.

The score is a ratio: the detail at 2 µm over the detail at 4 µm. Blur removes the finer first, whereas a paler stain or
less tissue in the tile lowers both alike. Detail is the mean square of a Laplacian whose taps lie that far apart. At
1 µm it is mostly the camera's noise and JPEG's, which add as much at every distance, so it is taken off both.
"""

import math

import cv2
import numpy as np

# Coarse enough that scans at 20x and 40x look alike.
_WORKING_MPP = 1.0
_NOISE_STEP_PX, _FINE_STEP_PX, _COARSE_STEP_PX = 1, 2, 4
_MIN_SIDE_PX = 16
_ENOUGH_ROWS = 80
# The sum of the Laplacian's squared weights. Divided by it, white noise gives its own variance.
_NOISE_GAIN = 20
# Variances of grey levels. Beyond this, what looks like noise at 1 µm/px is fine texture.
_MAX_NOISE = 25.0
# Glass, and pen on glass, have less detail than this.
_MIN_DETAIL = 2.0
# Of the tile's variance. A single sharp edge across the tile has several times this.
_MIN_DETAIL_SHARE = 0.002


def focus_score(tile: np.ndarray, tile_mpp: float) -> float:
    """Scores a tile: about 0.5 to 0.9 for sharp tissue, under 0.4 for blur, and 0 for blank glass.

    A tile too small to judge scores 1. Tiles coarser than 1 µm/px are judged at their own scale, so blur that they
    cannot show does not count.
    """
    mpp = max(_WORKING_MPP, tile_mpp)
    side_px = round(len(tile) * tile_mpp / mpp)
    if side_px < _MIN_SIDE_PX:
        return 1.0
    grey = _shrunk(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), side_px)
    levels = grey.astype(np.int16)
    # Larger pixels have averaged more of the noise away.
    noise = min(_noise(_laplacian(levels, _NOISE_STEP_PX)), _MAX_NOISE / mpp**2)
    fine = max(0, _detail(_laplacian(levels, _FINE_STEP_PX)) - noise)
    coarse = _detail(_laplacian(levels, _COARSE_STEP_PX)) - noise
    # JPEG smears noise over neighbouring pixels, and turns a smooth slope into steps. Both pass for detail.
    variance = cv2.meanStdDev(grey)[1].item() ** 2
    if coarse < _MIN_DETAIL + noise / 2 + _MIN_DETAIL_SHARE * variance:
        return 0.0
    return math.sqrt(fine / coarse)


def _shrunk(grey: np.ndarray, side_px: int) -> np.ndarray:
    """Shrinks in bilinear steps of at most a half, which are close to an area average and several times as fast."""
    while len(grey) > side_px:
        next_px = max(side_px, len(grey) // 2)
        grey = cv2.resize(grey, (next_px, next_px), interpolation=cv2.INTER_LINEAR)
    return grey


def _laplacian(levels: np.ndarray, step_px: int) -> np.ndarray:
    """Returns the Laplacian with taps `step_px` apart. It leaves out a margin, and some rows of a large tile."""
    margin, end = _COARSE_STEP_PX, len(levels) - _COARSE_STEP_PX
    row_stride = max(1, len(levels) // _ENOUGH_ROWS)

    def shifted(down: int, right: int) -> np.ndarray:
        return levels[margin + down : end + down : row_stride, margin + right : end + right]

    # OpenCV adds these views faster than NumPy, which would first copy them.
    vertical = cv2.add(shifted(-step_px, 0), shifted(step_px, 0))
    horizontal = cv2.add(shifted(0, -step_px), shifted(0, step_px))
    return cv2.addWeighted(cv2.add(vertical, horizontal), 1, shifted(0, 0), -4, 0)


def _detail(laplacian: np.ndarray) -> float:
    """Returns a Laplacian's mean square, scaled so that white noise gives its variance."""
    return cv2.norm(laplacian, cv2.NORM_L2SQR) / laplacian.size / _NOISE_GAIN


def _noise(laplacian: np.ndarray) -> float:
    """Estimates the variance of Gaussian noise from a Laplacian's mean absolute value.

    A few thin lines, such as the walls of fat cells, barely raise that mean.
    """
    mean_size = cv2.norm(laplacian, cv2.NORM_L1) / laplacian.size
    return math.pi / 2 * mean_size**2 / _NOISE_GAIN
