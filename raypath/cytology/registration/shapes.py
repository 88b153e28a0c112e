"""Aligns two sections that share their shapes but not their fine detail.

The likeliest poses are each allowed to bend a little, at rising resolutions. The winner is then compared with the
others, which had the same freedom: between unrelated sections, and between two round outlines, none stands out.
"""

from dataclasses import dataclass

import numpy as np

from raypath.cytology.registration.deformation import SectionPair, Warp
from raypath.cytology.registration.edges import Specimen
from raypath.cytology.registration.geometry import distances, fit_similarity
from raypath.cytology.registration.matching import consistency
from raypath.cytology.registration.shape_search import distinct_warps, search_shapes

# The smaller specimen's side at each resolution, and the number of poses that enter it.
_STAGES = {40: 24, 64: 16, 128: 8}
_MIN_SIDE_PX = 64
_MIN_BREADTH = 0.1  # the shortest edge of either specimen's box, as a share of the smaller specimen's side
_MAX_SEARCHED_PX = 700  # the diagonals of both specimens' boxes together, at the first resolution
_TILES_ACROSS = 8
_MIN_EXPLAINED = 0.5  # the share of the squared misfit that a fitted scale must explain to be used
ERROR_QUANTILE = 0.9


@dataclass(frozen=True)
class ShapeMatch:
    """A pose (3×3), its confidence, and how far it is off for most tissue, in the small image's pixels."""

    pose: np.ndarray
    confidence: float
    error_px: float


def match_shapes(first: np.ndarray, second: np.ndarray, scale: float) -> ShapeMatch | None:
    """Finds where `first` lies in `second`, with the error in the pixels of `first`.

    Returns None if either image is blank or too small, or the search would be too large.
    """
    first_specimen, second_specimen = Specimen.of(first), Specimen.of(second)
    if first_specimen is None or second_specimen is None:
        return None
    if first_specimen.side_px * scale <= second_specimen.side_px:
        return _find_within(first_specimen, second_specimen, scale)
    reverse = _find_within(second_specimen, first_specimen, 1 / scale)
    if reverse is None:
        return None
    return ShapeMatch(np.linalg.inv(reverse.pose), reverse.confidence, reverse.error_px / scale)


def _find_within(small: Specimen, large: Specimen, scale: float) -> ShapeMatch | None:
    """Finds the smaller specimen in the larger. Returns None if they cannot be searched."""
    if not _can_be_searched(small, large, scale):
        return None
    warps: list[Warp] = []
    winners = []
    for side_px, pose_count in _STAGES.items():
        shrink = small.side_px / side_px
        sections = SectionPair(small.edges(shrink), large.edges(shrink * scale), side_px)
        if not sections.small.covered.any():
            return None
        if not warps:
            warps = search_shapes(sections, pose_count)
        warps = [sections.improved(sections.improved(warp)) for warp in warps[:pose_count]]
        warps.sort(key=sections.total_agreement, reverse=True)
        warps = distinct_warps(sections, warps, pose_count)
        winners.append((warps[0], _confidence(sections, warps)))

    # Shapes may stand out at any resolution, but a resolution counts only if it chose the same pose as the last.
    confidence = max(stage_confidence for warp, stage_confidence in winners if _is_same_pose(sections, warps[0], warp))
    pose, error_px = _rigid_fit(sections, warps[0])
    return ShapeMatch(pose, confidence, error_px + shrink)


def _is_same_pose(sections: SectionPair, first: Warp, second: Warp) -> bool:
    """Returns whether two warps put the tissue in about the same place."""
    return len(distinct_warps(sections, [first, second], 2)) == 1


def _can_be_searched(small: Specimen, large: Specimen, scale: float) -> bool:
    """Returns whether the specimens are large and broad enough to match, and the search small enough to run."""
    boxes_px = np.array([small.pixels.shape[:2], np.divide(large.pixels.shape[:2], scale)])
    searched_px = np.hypot(*boxes_px.T).sum() * min(_STAGES) / small.side_px
    is_broad = boxes_px.min() >= _MIN_BREADTH * small.side_px
    return bool(small.side_px * min(1, scale) >= _MIN_SIDE_PX and is_broad and searched_px <= _MAX_SEARCHED_PX)


def _confidence(sections: SectionPair, warps: list[Warp]) -> float:
    """Returns how consistently tiles match better under the first warp than under its closest rival."""
    best, *rivals = (sections.agreement_of_tiles(warp, _TILES_ACROSS) for warp in warps)
    return min((consistency(best - rival) for rival in rivals), default=0.0)


def _rigid_fit(sections: SectionPair, warp: Warp) -> tuple[np.ndarray, float]:
    """Returns the pose nearest to a warp, and its error in the small image's pixels.

    The scale changes only if that explains much of the bending.
    """
    centres = sections.cell_centres
    weights = sections.match_weights(warp)
    targets = centres + sections.shifts(warp).reshape(-1, 2)
    unscaled = fit_similarity(centres, targets, weights, zoom=1)
    scaled = fit_similarity(centres, targets, weights)
    unscaled_misfit = weights @ distances(unscaled, centres, targets) ** 2
    scaled_misfit = weights @ distances(scaled, centres, targets) ** 2
    fit = scaled if scaled_misfit < (1 - _MIN_EXPLAINED) * unscaled_misfit else unscaled
    error_px = np.quantile(distances(fit, centres, targets), ERROR_QUANTILE, weights=weights, method="inverted_cdf")
    return warp.pose @ fit, float(error_px)
