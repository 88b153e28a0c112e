"""Converts 16-bit colour to the 8 bits that tiles have, on one scale for the whole slide."""

from collections.abc import Iterator

import cv2
import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Grid
from raypath.slides.readers.base import Contents, Patch, Reader

_SAMPLE_SIDE_PX, _MAX_SAMPLES = 256, 256


class EightBitReader:
    """Reads through another backend. The highest value that the header's bit depth allows becomes 255."""

    def __init__(self, source: Reader) -> None:
        self._source, self.contents = source, Contents()
        self.name, self.scene_count, self.mpp_xy = source.name, source.scene_count, source.mpp_xy
        self.levels, self.bounds_px = source.levels, source.bounds_px
        self.block_side, self.max_cell_px = source.block_side, source.max_cell_px

    def icc_profile(self) -> bytes | None:
        return self._source.icc_profile()

    def close(self) -> None:
        self._source.close()

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        scale = 255 / self._source.contents.background
        for patch in self._source.read(grid, cells, shrink, plane=plane, draft=draft):
            yield None if patch is None else Patch(cv2.convertScaleAbs(patch.pixels, alpha=scale), patch.unscanned)


def require_known_white(source: Reader) -> None:
    """Refuses a slide that claims 16 bits unless some sampled value needs all 16.

    A camera's 10, 12 or 14 bits are often stored as 16, and then the value of white is not known.
    """
    if source.contents.bit_depth < 16:
        return
    level = source.levels[-1]
    grid = Grid(len(source.levels) - 1, level, (min(_SAMPLE_SIDE_PX, *level.size_px),) * 2)
    cells = np.random.default_rng(0).permutation(grid.cells())[:_MAX_SAMPLES]
    patches = (next(source.read(grid, cell[None], 1)) for cell in cells)
    if not any(patch and (patch.pixels[~patch.unscanned] >= 2**15).any() for patch in patches):
        raise SourceError(
            "its pixels are not 8-bit colour, and their white cannot be known: the header says 16 bits, but the "
            "values use fewer. Export it as 8-bit RGB, or as an OME-TIFF that states its SignificantBits."
        )
