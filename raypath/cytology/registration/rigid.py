"""Global rigid alignment, by fine detail or else by shapes: any angle, mirrored or not, with a confidence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, tee
from typing import Literal

import numpy as np

from raypath.cytology.registration.coarse_to_fine import Pyramid, Start, side_px
from raypath.cytology.registration.geometry import shrinking, square
from raypath.cytology.registration.local_shifts import local_shifts_px
from raypath.cytology.registration.overviews import Overview, rescaled
from raypath.cytology.registration.shapes import ERROR_QUANTILE, match_shapes

REGISTRATION_VERSION = 1
MIN_CONFIDENCE = 2.5
_MAX_UNBENT_PX = 1.5  # at the resolution where the detail matches best
_FINE_SIDE_PX = 256
_SHAPES_PRECISION = 0.01  # of the side


@dataclass(frozen=True)
class Alignment:
    """Where the fixed image lies in the moving one. Unless it is `ok`, that is only the best guess.

    Attributes:
        matrix: 2×3, from fixed x, y to moving x, y, with pixel centres at whole numbers.
        score: Mutual information of the aligned images, in bits a pixel.
        confidence: How consistently the parts of the images match here rather than elsewhere; at most 16.
        matched_by: `detail` for images of one section, or `shapes` for sections that differ in detail or are bent.
        error_px: The distance, in fixed pixels, within which the matrix places nine tenths or more of the tissue that
            matches. None if it was not measured, as for a refused pair.
    """

    matrix: np.ndarray
    score: float
    confidence: float
    matched_by: Literal["detail", "shapes"] = "detail"
    error_px: float | None = None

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


Aligner = Callable[[np.ndarray, np.ndarray, float], Alignment]


def align_images(fixed: np.ndarray, moving: np.ndarray, scale: float = 1) -> Alignment:
    """Aligns images (height, width[, channels]) of any type, of one section or of serial sections.

    `scale` is moving px per fixed px, right to about 3%. It is kept unless the images show another.
    """
    return _smaller_first(_by_detail_or_shapes, fixed, moving, scale)


def align_one_specimen(fixed: np.ndarray, moving: np.ndarray, scale: float = 1) -> Alignment:
    """Aligns images of the very same cells: by their detail alone, always fitting the scale.

    Stored cells and saved models depend on its exact result, which `REGISTRATION_VERSION` names.
    """
    return _smaller_first(_by_detail, fixed, moving, scale)


def align_overviews(fixed: Overview, moving: Overview, scale: float, align: Aligner = align_one_specimen) -> Alignment:
    """Aligns the scans that two overviews show. The scale, the matrix and its error are in level-0 px."""
    found = align(fixed.pixels, moving.pixels, scale * fixed.shrink / moving.shrink)
    matrix = rescaled(found.matrix, 1 / fixed.shrink, 1 / moving.shrink)
    return replace(found, matrix=matrix, error_px=found.error_px and found.error_px * fixed.shrink)


def _smaller_first(align: Aligner, fixed: np.ndarray, moving: np.ndarray, scale: float) -> Alignment:
    fixed, moving = np.atleast_3d(fixed), np.atleast_3d(moving)
    if side_px(fixed) * scale <= side_px(moving):
        return align(fixed, moving, scale)
    found = align(moving, fixed, 1 / scale)
    matrix = np.linalg.inv(square(found.matrix))[:2]
    return replace(found, matrix=matrix, error_px=found.error_px and found.error_px / scale)


def _by_detail(small: np.ndarray, large: np.ndarray, scale: float) -> Alignment:
    pyramid = Pyramid(small, large, scale)
    return _first_match((_followed(pyramid, start, keep_scale=False) for start in pyramid.starts()), scale)[0]


def _by_detail_or_shapes(small: np.ndarray, large: np.ndarray, scale: float) -> Alignment:
    pyramid = Pyramid(small, large, scale)
    # Where the signal is sparse, a free scale drifts at the coarse resolutions and takes the pose with it. So the
    # searches are followed a second time, at the stated scale.
    starts, starts_again = tee(pyramid.starts())
    free = (_followed(pyramid, start, keep_scale=False) for start in starts)
    kept = (_followed(pyramid, start, keep_scale=True) for start in starts_again)
    found, side = _first_match(chain(free, kept), scale)
    if side is None:
        return found
    if found.ok:
        found = _with_settled_scale(pyramid, found, scale, side)
        levels = pyramid.levels[side]
        shifts_px = local_shifts_px(*levels, square(found.matrix))
        error_px = float(np.quantile(shifts_px, ERROR_QUANTILE) + 1) * levels[0].shrink
        found = replace(found, error_px=error_px)
        # Detail fits one part of a bent section, and leaves the rest further off than its shapes would.
        is_bent = np.median(shifts_px) > _MAX_UNBENT_PX and error_px > _SHAPES_PRECISION * side_px(small)
        if not is_bent and _shares_fine_detail(pyramid, found, side):
            return found

    shapes = match_shapes(small, large, scale)
    if shapes is None:
        return found
    guess = Alignment(shapes.pose[:2], pyramid.information(shapes.pose), shapes.confidence, "shapes")
    if guess.ok:
        return replace(guess, error_px=shapes.error_px)
    return max(found, guess, key=lambda each: each.confidence)


def _shares_fine_detail(pyramid: Pyramid, found: Alignment, side: int) -> bool:
    """Whether a match that is best at `side` holds at a fine resolution. At coarse ones, shapes pass for detail."""
    fine_side = min(_FINE_SIDE_PX, pyramid.sides[-1])
    return side >= fine_side or pyramid.match(fine_side).confidence(square(found.matrix), paired=True) >= MIN_CONFIDENCE


def _followed(pyramid: Pyramid, start: Start, *, keep_scale: bool) -> tuple[Alignment, int]:
    """Where a search leads, and the resolution at which that is most confident."""
    pose = start.follow(keep_scale=keep_scale)
    confidence, side = pyramid.confidence(pose, paired=keep_scale)
    return Alignment(pose[:2], pyramid.information(pose), confidence), side


def _first_match(attempts: Iterator[tuple[Alignment, int]], scale: float) -> tuple[Alignment, int | None]:
    """The first attempt that is confident, or else the best. If there are none, it has no resolution."""
    guesses = []
    for found, side in attempts:
        guesses.append((found, side))
        if found.ok:
            break
    if not guesses:
        return Alignment(shrinking(1 / scale)[:2], 0.0, 0.0), None
    return max(guesses, key=lambda guess: guess[0].confidence)


def _with_settled_scale(pyramid: Pyramid, found: Alignment, scale: float, side: int) -> Alignment:
    """The match at the stated scale, unless the images clearly prefer another."""
    pose = square(found.matrix)
    if np.isclose(found.scale, scale):
        kept, free = pose, pyramid.refined(pose, side)
    else:
        kept, free = pyramid.refined(pose, side, scale), pose
    pose = free if pyramid.preference(free, kept) >= MIN_CONFIDENCE else kept
    return replace(found, matrix=pose[:2], score=pyramid.information(pose))
