"""Which aligned cells to keep."""

import numpy as np
from scipy.spatial import KDTree

from raypath.storage.files import Arrays
from raypath.study.input_settings import ScansInput

VERDICTS = ("kept", "edge", "no_match", "disagrees", "torn", "low_contrast")
KEPT, EDGE, NO_MATCH, DISAGREES, TORN, LOW_CONTRAST = range(len(VERDICTS))
_MAX_TEAR = 1


def judge(cells: Arrays, settings: ScansInput) -> np.ndarray:
    """Each of a scan's cells as the position in `VERDICTS` of the first reason to drop it, or else as `KEPT`."""
    inside, disagrees, dim = cells["inside"], *np.zeros((2, len(cells["inside"])), bool)
    trusted = inside & cells["matched"]
    distances_px = disagreement_px(cells["position"][trusted], cells["shift"][trusted], settings.neighbours)
    disagrees[trusted] = distances_px > settings.max_disagreement_px
    by_contrast = np.flatnonzero(inside)[np.argsort(cells["focus"][inside, 1], kind="stable")]
    dim[by_contrast[: int(settings.drop_low_contrast * len(by_contrast))]] = True
    reasons = {
        EDGE: ~inside,
        NO_MATCH: ~trusted,
        DISAGREES: disagrees,
        TORN: cells["tear"] > _MAX_TEAR,
        LOW_CONTRAST: dim,
    }
    return np.select(list(reasons.values()), list(reasons), KEPT)


def disagreement_px(points: np.ndarray, shifts: np.ndarray, neighbours: int) -> np.ndarray:
    """How far each shift is from the median of the nearest other cells'. A lone cell has none to agree with."""
    if len(points) < 2:
        return np.full(len(points), np.inf)
    nearest = KDTree(points).query(points, list(range(2, min(neighbours + 1, len(points)) + 1)))[1]
    return np.hypot(*(shifts - np.median(shifts[nearest], axis=1)).T)
