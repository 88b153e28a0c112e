"""Decides which aligned cells to keep."""

import numpy as np
from scipy.spatial import KDTree

from raypath.storage.files import Arrays
from raypath.study.input_settings import ScansInput

VERDICTS = ("kept", "edge", "no_match", "disagrees", "torn", "low_contrast")
KEPT, EDGE, NO_MATCH, DISAGREES, TORN, LOW_CONTRAST = range(len(VERDICTS))
_MAX_TEAR = 1


def cell_verdicts(cells: Arrays, settings: ScansInput) -> np.ndarray:
    """Returns, for each of a scan's cells, the index in `VERDICTS` of the first reason to drop it, or `KEPT`."""
    inside = cells["inside"]
    disagrees = np.zeros(len(inside), bool)
    has_low_contrast = np.zeros(len(inside), bool)
    trusted = inside & cells["matched"]
    distances_px = disagreement_px(cells["position"][trusted], cells["shift"][trusted], settings.neighbours)
    disagrees[trusted] = distances_px > settings.max_disagreement_px
    by_contrast = np.flatnonzero(inside)[np.argsort(cells["focus"][inside, 1], kind="stable")]
    has_low_contrast[by_contrast[: int(settings.drop_low_contrast * len(by_contrast))]] = True
    reasons = {
        EDGE: ~inside,
        NO_MATCH: ~trusted,
        DISAGREES: disagrees,
        TORN: cells["tear"] > _MAX_TEAR,
        LOW_CONTRAST: has_low_contrast,
    }
    return np.select(list(reasons.values()), list(reasons), KEPT)


def disagreement_px(points: np.ndarray, shifts: np.ndarray, neighbours: int) -> np.ndarray:
    """Returns how far each shift is from the median of the nearest other cells', or infinity for a lone cell."""
    if len(points) < 2:
        return np.full(len(points), np.inf)
    ranks = list(range(2, min(neighbours + 1, len(points)) + 1))  # the nearest point is the cell itself
    _, nearest = KDTree(points).query(points, ranks)
    return np.hypot(*(shifts - np.median(shifts[nearest], axis=1)).T)
