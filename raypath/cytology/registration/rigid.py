"""Global rigid alignment, by fine detail or else by shapes: any angle, mirrored or not, with a confidence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, tee
from typing import Literal

import numpy as np

from raypath.cytology.registration.coarse_to_fine import Candidates, Pyramid, image_side_px
from raypath.cytology.registration.geometry import as_3x3, shrinking
from raypath.cytology.registration.local_shifts import local_shifts_px
from raypath.cytology.registration.overviews import Overview, rescaled
from raypath.cytology.registration.shapes import ERROR_QUANTILE, match_shapes

REGISTRATION_VERSION = 1
MIN_CONFIDENCE = 2.5
_MAX_UNBENT_PX = 1.5  # a larger median local shift, at the resolution that matches best, suggests bending
_FINE_SIDE_PX = 256
_SHAPES_PRECISION = 0.01  # the error to expect from matching shapes, as a share of the side


@dataclass(frozen=True)
class Alignment:
    """Where the fixed image lies in the moving one. Unless `ok` is true, the matrix is only the best guess.

    Attributes:
        matrix: 2×3, from fixed x, y to moving x, y, with pixel centres at whole numbers.
        score: Mutual information of the aligned images, in bits per pixel.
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
        """Moving pixels per fixed pixel, as fitted."""
        return float(np.hypot(*self.matrix[:, 0]))


Aligner = Callable[[np.ndarray, np.ndarray, float], Alignment]


def align_images(fixed: np.ndarray, moving: np.ndarray, scale: float = 1) -> Alignment:
    """Aligns images (height, width[, channels]) of any type, of one section or of serial sections.

    `scale` is moving px per fixed px, right to about 3%. It is kept unless another scale fits clearly better.
    """
    return _align_smaller_to_larger(_align_by_detail_or_shapes, fixed, moving, scale)


def align_one_specimen(fixed: np.ndarray, moving: np.ndarray, scale: float = 1) -> Alignment:
    """Aligns images of the very same cells: by their detail alone, always fitting the scale.

    Stored cells and saved models depend on the exact result, so any change to it needs a new `REGISTRATION_VERSION`.
    """
    return _align_smaller_to_larger(_align_by_detail, fixed, moving, scale)


def align_overviews(fixed: Overview, moving: Overview, scale: float, align: Aligner = align_one_specimen) -> Alignment:
    """Aligns the scans that two overviews show. The scale, the matrix and its error are in level-0 px."""
    alignment = align(fixed.pixels, moving.pixels, scale * fixed.shrink / moving.shrink)
    matrix = rescaled(alignment.matrix, 1 / fixed.shrink, 1 / moving.shrink)
    error_px = None if alignment.error_px is None else alignment.error_px * fixed.shrink
    return replace(alignment, matrix=matrix, error_px=error_px)


def _align_smaller_to_larger(align: Aligner, fixed: np.ndarray, moving: np.ndarray, scale: float) -> Alignment:
    """Calls `align` with the smaller image first, and returns the result as a map from `fixed` to `moving`."""
    fixed, moving = np.atleast_3d(fixed), np.atleast_3d(moving)
    if image_side_px(fixed) * scale <= image_side_px(moving):
        return align(fixed, moving, scale)
    alignment = align(moving, fixed, 1 / scale)
    matrix = np.linalg.inv(as_3x3(alignment.matrix))[:2]
    error_px = None if alignment.error_px is None else alignment.error_px / scale
    return replace(alignment, matrix=matrix, error_px=error_px)


def _align_by_detail(small: np.ndarray, large: np.ndarray, scale: float) -> Alignment:
    """Aligns two images by the fine detail that they share, fitting the scale."""
    pyramid = Pyramid(small, large, scale)
    attempts = (_refine(pyramid, candidates, keep_scale=False) for candidates in pyramid.searches())
    alignment, _ = _first_confident(attempts, scale)
    return alignment


def _align_by_detail_or_shapes(small: np.ndarray, large: np.ndarray, scale: float) -> Alignment:
    """Aligns two images by their detail, and tries their shapes if that match is unsure, bent or only coarse."""
    pyramid = Pyramid(small, large, scale)
    # Where the signal is sparse, a fitted scale drifts at the coarse resolutions and the pose goes wrong with it. So
    # if no attempt is confident, the same candidates are refined a second time, at the stated scale.
    searches, searches_again = tee(pyramid.searches())
    at_fitted_scale = (_refine(pyramid, candidates, keep_scale=False) for candidates in searches)
    at_stated_scale = (_refine(pyramid, candidates, keep_scale=True) for candidates in searches_again)
    alignment, side = _first_confident(chain(at_fitted_scale, at_stated_scale), scale)
    if side is None:
        return alignment
    if alignment.ok:
        alignment = _with_settled_scale(pyramid, alignment, scale, side)
        levels = pyramid.levels[side]
        shifts_px = local_shifts_px(*levels, as_3x3(alignment.matrix))
        error_px = float(np.quantile(shifts_px, ERROR_QUANTILE) + 1) * levels[0].shrink
        alignment = replace(alignment, error_px=error_px)
        # On a bent section, matching detail fits one part and leaves the rest further off than matching shapes would.
        is_bent = np.median(shifts_px) > _MAX_UNBENT_PX and error_px > _SHAPES_PRECISION * image_side_px(small)
        if not is_bent and _shares_fine_detail(pyramid, alignment, side):
            return alignment

    shapes = match_shapes(small, large, scale)
    if shapes is None:
        return alignment
    by_shapes = Alignment(shapes.pose[:2], pyramid.information(shapes.pose), shapes.confidence, "shapes")
    if by_shapes.ok:
        return replace(by_shapes, error_px=shapes.error_px)
    return by_shapes if by_shapes.confidence > alignment.confidence else alignment


def _shares_fine_detail(pyramid: Pyramid, alignment: Alignment, side: int) -> bool:
    """Returns whether a match that is best at the resolution `side` also holds at a fine resolution.

    At coarse resolutions, shared shapes can be mistaken for shared detail.
    """
    fine_side = min(_FINE_SIDE_PX, pyramid.sides[-1])
    if side >= fine_side:
        return True
    return pyramid.scorer(fine_side).confidence(as_3x3(alignment.matrix), paired=True) >= MIN_CONFIDENCE


def _refine(pyramid: Pyramid, candidates: Candidates, *, keep_scale: bool) -> tuple[Alignment, int]:
    """Refines one search's candidates. Returns the best alignment and the resolution at which it is most confident."""
    pose = candidates.refine(keep_scale=keep_scale)
    confidence, side = pyramid.confidence(pose, paired=keep_scale)
    return Alignment(pose[:2], pyramid.information(pose), confidence), side


def _first_confident(attempts: Iterator[tuple[Alignment, int]], scale: float) -> tuple[Alignment, int | None]:
    """Returns the first attempt that is confident, or else the best, as an alignment and its resolution.

    If there are no attempts, the alignment only applies `scale`, and the resolution is None.
    """
    guesses = []
    for alignment, side in attempts:
        guesses.append((alignment, side))
        if alignment.ok:
            break
    if not guesses:
        return Alignment(shrinking(1 / scale)[:2], 0.0, 0.0), None
    return max(guesses, key=lambda guess: guess[0].confidence)


def _with_settled_scale(pyramid: Pyramid, alignment: Alignment, scale: float, side: int) -> Alignment:
    """Returns the alignment at the stated scale, unless a fitted scale matches clearly better."""
    pose = as_3x3(alignment.matrix)
    if np.isclose(alignment.scale, scale):
        at_stated_scale = pose
        at_fitted_scale = pyramid.refined(pose, side)
    else:
        at_stated_scale = pyramid.refined(pose, side, scale)
        at_fitted_scale = pose
    fitted_is_better = pyramid.preference(at_fitted_scale, at_stated_scale) >= MIN_CONFIDENCE
    pose = at_fitted_scale if fitted_is_better else at_stated_scale
    return replace(alignment, matrix=pose[:2], score=pyramid.information(pose))
