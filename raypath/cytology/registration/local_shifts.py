"""Measures how far each part of an image is from its best match at a pose, for images that share their detail."""

from itertools import product

import cv2
import numpy as np

from raypath.cytology.palette import LABELS
from raypath.cytology.registration.levels import Level

_REACH_PX = 6
_OFFSETS = np.array(list(product(range(-_REACH_PX, _REACH_PX + 1), repeat=2)))
_PARTS_ACROSS = 5
_PRIOR_COUNT = 10
_MIN_SHARPNESS = 0.2  # of a part's peak, as a share of the 90th percentile over all parts
_CODES = LABELS + 1  # the extra code marks pixels outside the large image


def local_shifts_px(small: Level, large: Level, pose: np.ndarray) -> np.ndarray:
    """Returns the distance from the pose to the best match, in the level's pixels, for each part of `small`.

    Parts with no clear match are left out.
    """
    height, width = small.labels.shape
    matrix = large.from_original @ pose @ np.linalg.inv(small.from_original)
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    warped_large = cv2.warpAffine(large.labels, matrix[:2], (width, height), flags=flags, borderValue=(LABELS,))
    warped_large = np.pad(warped_large, _REACH_PX, constant_values=LABELS)
    small_codes = small.labels * _CODES

    def pairs(x: int, y: int) -> np.ndarray:
        """Returns a code for the pair of labels at each pixel, with the large image offset by (x, y)."""
        return small_codes + warped_large[_REACH_PX + y :, _REACH_PX + x :][:height, :width]

    def counts(x: int, y: int) -> np.ndarray:
        return cv2.calcHist([pairs(x, y)], [0], None, [256], [0, 256]).ravel() + _PRIOR_COUNT

    # A pair of labels' evidence for a match is the log ratio of its count at the pose to its count some way off.
    far_off = np.mean([counts(x, y) for x, y in product((-_REACH_PX, _REACH_PX), repeat=2)], axis=0)
    evidence = np.log2(counts(0, 0) / far_off)
    evidence[LABELS::_CODES] = 0
    part_px = np.sqrt(height * width) / _PARTS_ACROSS
    rows, columns = (np.arange(0, side - part_px / 2, part_px).astype(int) for side in (height, width))
    bits = np.array([_block_sums(cv2.LUT(pairs(x, y), evidence), rows, columns) for x, y in _OFFSETS])

    # A peak must exceed every score 3 px or more away. A lone straight edge gives a ridge, which does not.
    best = _OFFSETS[bits.argmax(0)]
    is_far = np.linalg.norm(_OFFSETS[:, None] - best, axis=2) >= 3
    sharpness = bits.max(0) - np.where(is_far, bits, -np.inf).max(0)
    is_clear = sharpness >= _MIN_SHARPNESS * np.quantile(sharpness, 0.9)
    return np.linalg.norm(best[is_clear], axis=1)


def _block_sums(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns the sum of each block of a grid, whose blocks start at the given rows and columns."""
    bands = np.array([band.sum(0) for band in np.split(image, rows[1:])])
    return np.add.reduceat(bands, columns, axis=1).ravel()
