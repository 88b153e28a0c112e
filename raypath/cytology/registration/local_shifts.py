"""How far the parts of two images that share their detail are from matching at a pose."""

from itertools import product

import cv2
import numpy as np

from raypath.cytology.palette import LABELS
from raypath.cytology.registration.levels import Level

_REACH_PX = 6
_OFFSETS = np.array(list(product(range(-_REACH_PX, _REACH_PX + 1), repeat=2)))
_PARTS_ACROSS = 5
_PRIOR_COUNT = 10
_MIN_SHARPNESS = 0.2  # of a part's peak, as a share of the clearer parts'
_CODES = LABELS + 1  # one more for what is outside the large image


def local_shifts_px(small: Level, large: Level, pose: np.ndarray) -> np.ndarray:
    """For each part of `small` with a clear match, how far that is from the pose, in the level's pixels."""
    height, width = small.labels.shape
    matrix = large.from_original @ pose @ np.linalg.inv(small.from_original)
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    partner = cv2.warpAffine(large.labels, matrix[:2], (width, height), flags=flags, borderValue=(LABELS,))
    partner, labels = np.pad(partner, _REACH_PX, constant_values=LABELS), small.labels * _CODES

    def pairs(x: int, y: int) -> np.ndarray:
        return labels + partner[_REACH_PX + y :, _REACH_PX + x :][:height, :width]

    def counts(x: int, y: int) -> np.ndarray:
        return cv2.calcHist([pairs(x, y)], [0], None, [256], [0, 256]).ravel() + _PRIOR_COUNT

    # A pair of labels speaks for a match by as much as it is commoner at the pose than some way off.
    far_off = np.mean([counts(x, y) for x, y in product((-_REACH_PX, _REACH_PX), repeat=2)], axis=0)
    evidence = np.log2(counts(0, 0) / far_off)
    evidence[LABELS::_CODES] = 0
    part_px = np.sqrt(height * width) / _PARTS_ACROSS
    rows, columns = (np.arange(0, side - part_px / 2, part_px).astype(int) for side in (height, width))
    bits = np.array([_sums(cv2.LUT(pairs(x, y), evidence), rows, columns) for x, y in _OFFSETS])

    # A peak must stand above everything 3 px from it, which that of a lone straight edge does not.
    best = _OFFSETS[bits.argmax(0)]
    is_far = np.linalg.norm(_OFFSETS[:, None] - best, axis=2) >= 3
    sharpness = bits.max(0) - np.where(is_far, bits, -np.inf).max(0)
    return np.linalg.norm(best[sharpness >= _MIN_SHARPNESS * np.quantile(sharpness, 0.9)], axis=1)


def _sums(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The sum of each block that starts at one of the rows and one of the columns."""
    bands = np.array([band.sum(0) for band in np.split(image, rows[1:])])
    return np.add.reduceat(bands, columns, axis=1).ravel()
