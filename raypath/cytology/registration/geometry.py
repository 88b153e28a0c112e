"""Maps of the plane as 3×3 matrices that act on (x, y, 1). Pixel centres lie at whole numbers."""

import numpy as np
from numpy.typing import ArrayLike

MIRROR = np.diag([-1.0, 1, 1])


def shift(by: ArrayLike) -> np.ndarray:
    """Moves points by (x, y)."""
    matrix = np.eye(3)
    matrix[:2, 2] = by
    return matrix


def turn(radians: float, zoom: float = 1) -> np.ndarray:
    """Turns about the origin, clockwise as an image is shown."""
    cos, sin = zoom * np.cos(radians), zoom * np.sin(radians)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def shrinking(factor: float) -> np.ndarray:
    """From an image's pixels to those of its copy that is `factor` times smaller."""
    return shift(-0.5) @ turn(0, 1 / factor) @ shift(0.5)


def square(matrix: ArrayLike) -> np.ndarray:
    """A 2×3 matrix as 3×3."""
    return np.vstack([np.asarray(matrix, float), [0, 0, 1]])
