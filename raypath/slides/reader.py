"""What a backend gives the rest of the package."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from raypath.slides.coordinates import Box, Grid, Level


class Patch(NamedTuple):
    """The pixels of one cell."""

    pixels: np.ndarray  # uint8 (h, w, 3), with the background colour where nothing was scanned
    unscanned: np.ndarray  # bool (h, w)


class Reader(Protocol):
    """An open slide file."""

    name: str
    levels: list[Level]  # largest first
    bounds_px: Box
    mpp_xy: tuple[float, float] | None  # as the header states it, however unlikely

    def icc_profile(self) -> bytes | None: ...

    def read(self, grid: Grid, cells: np.ndarray, shrink: int, *, draft: bool = False) -> Iterator[Patch | None]:
        """Yields each cell in turn, or None if its data is damaged. A cell's pixels never depend on the other cells.

        The caller will shrink each patch by `shrink`, which divides the cell's sides, so a backend may return it
        already shrunk by any factor of that. With `draft`, it need not do so by area averaging.
        """

    def close(self) -> None: ...
