"""The exhaustive stage: every angle, mirrored or not, at every shift."""

import cv2
import numpy as np

from raypath.cytology.registration.geometry import MIRROR, shift, turn
from raypath.cytology.registration.information import CrossInformation
from raypath.cytology.registration.levels import TONES, Level

_OVERHANG = 0.6
_ANGLES_PER_PX = 1.5


def search(small: Level, large: Level, window_px: int, keep: int) -> list[np.ndarray]:
    """The likeliest poses, best first, of the round central window of `small` in `large`. Poses map the original images."""
    cross = CrossInformation(large.tones, TONES, window_px, round(_OVERHANG * window_px))
    middle = (window_px - 1) / 2
    outside = np.hypot(*(np.indices((window_px, window_px)) - middle)) > window_px / 2
    angles = np.linspace(0, 2 * np.pi, round(_ANGLES_PER_PX * window_px), endpoint=False)
    bits, poses = np.empty((2, len(angles))), np.empty((2, len(angles), 3, 3))
    for side, flip in enumerate((np.eye(3), MIRROR)):
        for index, angle in enumerate(angles):
            to_window = shift(middle) @ turn(angle) @ flip @ shift(-small.centre)
            window = cv2.warpAffine(
                small.tones, to_window[:2], (window_px, window_px), flags=cv2.INTER_NEAREST, borderValue=(TONES,)
            )
            window[outside] = TONES
            bits[side, index], corner = cross.best(window)
            poses[side, index] = shift(corner) @ to_window
    peaks = (bits >= np.roll(bits, 1, axis=1)) & (bits >= np.roll(bits, -1, axis=1))
    best = poses[peaks][np.argsort(-bits[peaks], kind="stable")[:keep]]
    return list(np.linalg.inv(large.from_original) @ best @ small.from_original)
