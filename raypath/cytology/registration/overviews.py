"""Two scans, small enough to hold and detailed enough to align."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raypath.cytology.registration.geometry import shrinking, square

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
        pixels = scan.overview(scan.planes // 2, shrink)
        return cls(correct(pixels, shrink) if correct else pixels, scan.planes // 2, shrink)


def shrinks_for(fixed: "Scan", moving: "Scan", scale: float) -> tuple[int, int]:
    """Powers of two, as stored levels are, that bring both scans to about one pixel size."""
    sides = np.sqrt(np.prod(fixed.size_px)), np.sqrt(np.prod(moving.size_px)) / scale
    shrink = max(min(sides) / SMALLER_SIDE_PX, max(sides) / MAX_LARGER_SIDE_PX)
    return 2 ** max(0, round(np.log2(shrink))), 2 ** max(0, round(np.log2(shrink * scale)))


def rescaled(matrix: np.ndarray, fixed_shrink: float, moving_shrink: float) -> np.ndarray:
    """The same 2×3 map, between copies of the two images that are so many times smaller."""
    return (shrinking(moving_shrink) @ square(matrix) @ shrinking(1 / fixed_shrink))[:2]
