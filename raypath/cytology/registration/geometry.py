"""Maps of the plane as 3×3 matrices that act on (x, y, 1). Pixel centres lie at whole numbers."""

import numpy as np
from numpy.typing import ArrayLike

MIRROR = np.diag([-1.0, 1, 1])


def shift(by: ArrayLike) -> np.ndarray:
    """Returns the matrix that moves points by (x, y)."""
    matrix = np.eye(3)
    matrix[:2, 2] = by
    return matrix


def turn(radians: float, zoom: float = 1) -> np.ndarray:
    """Returns the matrix that rotates about the origin, clockwise as an image is shown, and scales by `zoom`."""
    cos, sin = zoom * np.cos(radians), zoom * np.sin(radians)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def shrinking(factor: float) -> np.ndarray:
    """Returns the matrix from an image's pixels to those of a copy that is `factor` times smaller."""
    return shift(-0.5) @ turn(0, 1 / factor) @ shift(0.5)


def as_3x3(matrix: ArrayLike) -> np.ndarray:
    """Returns a 2×3 affine matrix with the row (0, 0, 1) added."""
    return np.vstack([np.asarray(matrix, float), [0, 0, 1]])


def fit_similarity(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, zoom: float | None = None
) -> np.ndarray:
    """Returns the shift, rotation and zoom that map `sources` (n, 2) to `targets`, by weighted least squares.

    A given `zoom` is used instead of being fitted.
    """
    source_centre, target_centre = (np.average(points, axis=0, weights=weights) for points in (sources, targets))
    # With points as complex numbers, a rotation and a zoom are one multiplication.
    before = (sources - source_centre) @ [1, 1j]
    after = (targets - target_centre) @ [1, 1j]
    factor = (weights * before.conj() * after).sum() / (weights * abs(before) ** 2).sum()
    return shift(target_centre) @ turn(np.angle(factor), zoom or abs(factor)) @ shift(-source_centre)


def distances(matrix: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns how far from its target the matrix puts each of the `sources` (n, 2)."""
    return np.linalg.norm(sources @ matrix[:2, :2].T + matrix[:2, 2] - targets, axis=1)
