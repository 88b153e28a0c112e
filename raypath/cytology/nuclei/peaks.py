"""Finds the peaks in a map of responses. Each decision looks only nearby, so it is the same in any region."""

import cv2
import numpy as np
from scipy.spatial import KDTree

MERGE_PX = 6


def local_maxima(response: np.ndarray, threshold: float, allowed: np.ndarray) -> np.ndarray:
    """Returns the allowed pixels (x, y) above the threshold that no neighbour exceeds, except on the border."""
    is_peak = (response >= cv2.dilate(response, np.ones((3, 3), np.uint8))) & (response > threshold) & allowed
    rows, columns = np.divmod(np.flatnonzero(is_peak[1:-1, 1:-1]), response.shape[1] - 2)
    return np.column_stack([columns, rows]) + 1


def refined(response: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """Returns each peak moved to the top of a parabola through its neighbours."""
    x, y = peaks.T
    before = np.column_stack([response[y, x - 1], response[y - 1, x]]) - response[y, x, None]
    after = np.column_stack([response[y, x + 1], response[y + 1, x]]) - response[y, x, None]
    offsets = (before - after) / np.minimum(2 * (before + after), -1e-12)
    # Sixteenths add exactly to any origin, so neighbouring regions agree on which side of their border a point is.
    return peaks + np.rint(offsets * 16) / 16


def is_highest_nearby(points: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns which points have no higher score within MERGE_PX. Of equal scores, the first counts as higher.

    A point that is dropped still drops others. Otherwise a chain of points could carry a decision beyond any margin.
    """
    first, second = KDTree(points).query_pairs(MERGE_PX, output_type="ndarray").T
    kept = np.ones(len(points), bool)
    kept[np.where(scores[first] < scores[second], first, second)] = False
    return kept
