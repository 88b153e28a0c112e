"""The exhaustive search for shared detail: every angle, mirrored or not, at every shift."""

from collections.abc import Sequence

import cv2
import numpy as np

from raypath.cytology.registration.geometry import MIRROR, shift, turn
from raypath.cytology.registration.information import CrossInformation, shared_bits
from raypath.cytology.registration.levels import TONES, Level

_OVERHANG = 0.6  # the share of the window's width that may lie outside the large image
_ANGLES_PER_PX = 1.5  # angles to try per pixel of the window's width
_RING = np.pad(np.zeros((3, 3), np.uint8), 1, constant_values=1)


def search(small: Level, large: Level, window_px: int, keep: int) -> list[np.ndarray]:
    """Returns the `keep` likeliest poses, best first, by looking for a round window of `small` in `large`.

    The poses map the original images, not these levels.
    """
    overhang_px = round(_OVERHANG * window_px)
    cross = CrossInformation(large.tones, TONES, window_px, overhang_px)
    middle = (window_px - 1) / 2
    outside = np.hypot(*(np.indices((window_px, window_px)) - middle)) > window_px / 2
    angles = np.linspace(0, 2 * np.pi, round(_ANGLES_PER_PX * window_px), endpoint=False)
    bits = np.empty((2, len(angles)))
    poses = np.empty((2, len(angles), 3, 3))
    for mirrored, flip in enumerate((np.eye(3), MIRROR)):
        for index, angle in enumerate(angles):
            to_window = shift(middle) @ turn(angle) @ flip @ shift(-small.centre_of_detail)
            window = cv2.warpAffine(
                small.tones, to_window[:2], (window_px, window_px), flags=cv2.INTER_NEAREST, borderValue=(TONES,)
            )
            window[outside] = TONES
            bits[mirrored, index], corner = _sharpest_peak(shared_bits(cross.counts(window)))
            poses[mirrored, index] = shift(np.subtract(corner, overhang_px)) @ to_window
    # Only poses that score at least as well as both neighbouring angles are kept.
    peaks = (bits >= np.roll(bits, 1, axis=1)) & (bits >= np.roll(bits, -1, axis=1))
    best = poses[peaks][np.argsort(-bits[peaks], kind="stable")[:keep]]
    return list(np.linalg.inv(large.from_original) @ best @ small.from_original)


def _sharpest_peak(bits: np.ndarray) -> tuple[float, Sequence[int]]:
    """Returns the most by which any shift scores above all shifts 2 px away, and that shift (x, y).

    Matching outlines raise the score over a broad range of shifts, so they count for little here.
    """
    _, height, _, where = cv2.minMaxLoc(bits - cv2.dilate(bits, _RING))
    return height, where
