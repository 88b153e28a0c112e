"""Aligning two sections that share their shapes but not their fine detail.

The likeliest poses are each allowed to bend a little, at rising resolutions. The winner is then compared with the
others, which had the same freedom: between unrelated sections, and between two round outlines, none stands out.
"""

from dataclasses import dataclass

import numpy as np

from raypath.cytology.registration.deformation import Sections, Warp
from raypath.cytology.registration.edges import Specimen
from raypath.cytology.registration.geometry import distances, fit_similarity
from raypath.cytology.registration.matching import consistency
from raypath.cytology.registration.shape_search import distinct, search_shapes

# The smaller specimen's side at each resolution, and the number of poses that enter it.
_STAGES = {40: 24, 64: 16, 128: 8}
_MIN_SIDE_PX = 64
_MIN_BREADTH = 0.1  # of either specimen, as a share of that side
_MAX_SEARCHED_PX = 700  # the diagonals of both specimens' boxes together, at the first resolution
_TILES_ACROSS = 8
_MIN_EXPLAINED = 0.5  # the share of the squared misfit that another scale must explain
ERROR_QUANTILE = 0.9


@dataclass(frozen=True)
class ShapeMatch:
    """A pose (3×3), its confidence, and how far it is off for most tissue, in the small image's pixels."""

    pose: np.ndarray
    confidence: float
    error_px: float


def match_shapes(first: np.ndarray, second: np.ndarray, scale: float) -> ShapeMatch | None:
    """Where `first` lies in `second`, with the error in the former's pixels. None if either is blank or too small."""
    specimens = Specimen.of(first), Specimen.of(second)
    if specimens[0] is None or specimens[1] is None:
        return None
    if specimens[0].side_px * scale <= specimens[1].side_px:
        return _find_within(specimens[0], specimens[1], scale)
    found = _find_within(specimens[1], specimens[0], 1 / scale)
    return found and ShapeMatch(np.linalg.inv(found.pose), found.confidence, found.error_px / scale)


def _find_within(small: Specimen, large: Specimen, scale: float) -> ShapeMatch | None:
    if not _can_be_searched(small, large, scale):
        return None
    warps: list[Warp] = []
    winners = []
    for side_px, poses in _STAGES.items():
        shrink = small.side_px / side_px
        sections = Sections(small.edges(shrink), large.edges(shrink * scale), side_px)
        if not sections.small.covered.any():
            return None
        warps = warps[:poses] or search_shapes(sections, poses)
        warps = [sections.improved(sections.improved(warp)) for warp in warps]
        warps.sort(key=sections.total_likeness, reverse=True)
        warps = distinct(sections, warps, poses)
        winners.append((warps[0], _confidence(sections, warps)))

    # Shapes may stand out at any of the resolutions, but only those count that chose the final winner.
    confidence = max(value for warp, value in winners if len(distinct(sections, [warps[0], warp], 2)) == 1)
    pose, error_px = _rigid_fit(sections, warps[0])
    return ShapeMatch(pose, confidence, error_px + shrink)


def _can_be_searched(small: Specimen, large: Specimen, scale: float) -> bool:
    boxes_px = np.array([small.pixels.shape[:2], np.divide(large.pixels.shape[:2], scale)])
    searched_px = np.hypot(*boxes_px.T).sum() * min(_STAGES) / small.side_px
    is_broad = boxes_px.min() >= _MIN_BREADTH * small.side_px
    return bool(small.side_px * min(1, scale) >= _MIN_SIDE_PX and is_broad and searched_px <= _MAX_SEARCHED_PX)


def _confidence(sections: Sections, warps: list[Warp]) -> float:
    """How consistently tiles match better under the first warp than under its closest rival."""
    best, *rivals = (sections.likeness_of_tiles(warp, _TILES_ACROSS) for warp in warps)
    return min((consistency(best - rival) for rival in rivals), default=0.0)


def _rigid_fit(sections: Sections, warp: Warp) -> tuple[np.ndarray, float]:
    """The pose nearest to a warp, and its error. The scale changes only if that explains much of the bending."""
    places, weights = sections.places, sections.matched(warp)
    targets = places + sections.shifts(warp).reshape(-1, 2)
    kept, free = fit_similarity(places, targets, weights, zoom=1), fit_similarity(places, targets, weights)
    kept_misfit, free_misfit = (weights @ distances(fit, places, targets) ** 2 for fit in (kept, free))
    fit = free if free_misfit < (1 - _MIN_EXPLAINED) * kept_misfit else kept
    error_px = np.quantile(distances(fit, places, targets), ERROR_QUANTILE, weights=weights, method="inverted_cdf")
    return warp.pose @ fit, float(error_px)
