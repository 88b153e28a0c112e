"""Reads reduced copies of two scans, small enough to hold in memory and detailed enough to align."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raypath.cytology.registration.geometry import as_3x3, shrinking

if TYPE_CHECKING:
    from raypath.slides.scans import Scan

SMALLER_SIDE_PX = 1024
MAX_LARGER_SIDE_PX = 2048


@dataclass(frozen=True)
class Overview:
    """One plane of a scan, `shrink` times smaller."""

    pixels: np.ndarray
    plane: int
    shrink: int

    @classmethod
    def of(
        cls, scan: "Scan", shrink: int, correct: Callable[[np.ndarray, int], np.ndarray] | None = None
    ) -> "Overview":
        """Reads the middle plane, and passes it through `correct(pixels, shrink)`."""
        plane = scan.planes // 2
        pixels = scan.overview(plane, shrink)
        if correct:
            pixels = correct(pixels, shrink)
        return cls(pixels, plane, shrink)


def shrinks_for(fixed: "Scan", moving: "Scan", scale: float) -> tuple[int, int]:
    """Returns the factors by which to shrink the fixed and the moving scan to about the same pixel size.

    Both are powers of two, as a scan's stored levels are.
    """
    sides = np.sqrt(np.prod(fixed.size_px)), np.sqrt(np.prod(moving.size_px)) / scale
    shrink = max(min(sides) / SMALLER_SIDE_PX, max(sides) / MAX_LARGER_SIDE_PX)
    return 2 ** max(0, round(np.log2(shrink))), 2 ** max(0, round(np.log2(shrink * scale)))


def rescaled(matrix: np.ndarray, fixed_shrink: float, moving_shrink: float) -> np.ndarray:
    """Converts a 2×3 map between two images to the map between copies that are smaller by the given factors."""
    return (shrinking(moving_shrink) @ as_3x3(matrix) @ shrinking(1 / fixed_shrink))[:2]
