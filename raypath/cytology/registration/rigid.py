"""Global rigid alignment by cross-mutual information: any angle, mirrored or not, with a confidence."""

from dataclasses import dataclass, replace

import numpy as np

from raypath.cytology.registration.coarse_to_fine import attempts, side_px
from raypath.cytology.registration.geometry import shrinking, square
from raypath.cytology.registration.overviews import Overview, rescaled

REGISTRATION_VERSION = 1
MIN_CONFIDENCE = 2.5


@dataclass(frozen=True)
class Alignment:
    """Where the fixed image lies in the moving one. Unless it is `ok`, that is only the best guess.

    Attributes:
        matrix: 2×3, from fixed x, y to moving x, y, with pixel centres at whole numbers.
        score: Mutual information of the aligned images, in bits a pixel.
        confidence: How consistently the parts of the images match here rather than nearby; at most 16.
    """

    matrix: np.ndarray
    score: float
    confidence: float

    @property
    def ok(self) -> bool:
        return self.confidence >= MIN_CONFIDENCE

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.matrix[:, :2]) < 0)

    @property
    def angle_deg(self) -> float:
        """The clockwise turn, from -180 to 180, after any mirroring of left and right."""
        return float(np.degrees(np.arctan2(-self.matrix[0, 1], self.matrix[1, 1])))

    @property
    def scale(self) -> float:
        """Moving pixels per fixed pixel, as found."""
        return float(np.hypot(*self.matrix[:, 0]))


def align_images(fixed: np.ndarray, moving: np.ndarray, scale: float = 1) -> Alignment:
    """Aligns images (height, width[, channels]) of any type. `scale` is moving px per fixed px, right to about 3%."""
    fixed, moving = np.atleast_3d(fixed), np.atleast_3d(moving)
    if side_px(fixed) * scale <= side_px(moving):
        return _find_within(fixed, moving, scale)
    found = _find_within(moving, fixed, 1 / scale)
    return replace(found, matrix=np.linalg.inv(square(found.matrix))[:2])


def align_overviews(fixed: Overview, moving: Overview, scale: float) -> Alignment:
    """Aligns the scans that two overviews show. The scale and the matrix are in level-0 px."""
    found = align_images(fixed.pixels, moving.pixels, scale * fixed.shrink / moving.shrink)
    return replace(found, matrix=rescaled(found.matrix, 1 / fixed.shrink, 1 / moving.shrink))


def _find_within(small: np.ndarray, large: np.ndarray, scale: float) -> Alignment:
    guesses = []
    for pose, score, confidence in attempts(small, large, scale):
        guesses.append(Alignment(pose[:2], score, confidence))
        if guesses[-1].ok:
            break
    return max(guesses, key=lambda guess: guess.confidence, default=Alignment(shrinking(1 / scale)[:2], 0.0, 0.0))
