"""Reads a few small spots of a slide in detail, to settle what its overview cannot show."""

import cv2
import numpy as np

from raypath.slides.coordinates import Grid, coarsest_level
from raypath.slides.opening import Slide

# Fine enough to show nuclei and the gaps between fibres, and coarse enough to average a camera's noise away.
_MPP = 2.0
_SIDE_UM = 64
_MIN_SIDE_PX = 8
_LEVEL_SLACK = 1.05


class CloseUps:
    """Reads squares of 64 µm at 2 µm/px, or as near to that as the slide allows."""

    def __init__(self, slide: Slide) -> None:
        self._slide = slide
        index = coarsest_level(slide.backend.levels, _LEVEL_SLACK * _MPP / slide.mpp)
        level = slide.backend.levels[index]
        side_px = max(_MIN_SIDE_PX, round(_SIDE_UM / (slide.mpp * max(level.downsample))))
        self._grid = Grid(index, level, (side_px, side_px))
        self._side_px = min(side_px, round(_SIDE_UM / _MPP))
        self.mpp = max(_MPP, slide.mpp)

    def colours(self, regions: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
        """For each point, the colours (n, 3) around it that lie in its region. There are none if they cannot be read.

        Args:
            regions: A picture of the whole slide, in which the pixels of a region share a value.
            points: Columns and rows of that picture (m, 2).
        """
        to_picture = np.divide(regions.shape[::-1], self._slide.size_px)
        cell_px = np.multiply(self._grid.cell_px, self._grid.level.downsample)
        cells = ((points + 0.5) / to_picture // cell_px).astype(np.int32)
        point_colours = [np.zeros((0, 3), np.uint8)] * len(points)
        # Readers are fastest row by row.
        order = [index for index in np.lexsort(cells.T) if (cells[index] < self._grid.shape).all()]
        if not order:
            return point_colours
        centres = (np.arange(self._side_px) + 0.5) / self._side_px
        for index, patch in zip(order, self._slide.backend.read(self._grid, cells[order], 1), strict=True):
            if patch is None:
                continue
            pixels = cv2.resize(patch.pixels, (self._side_px, self._side_px), interpolation=cv2.INTER_AREA)
            columns, rows = ((cells[index] + centres[:, None]) * cell_px * to_picture).astype(int).T
            under = regions.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
            point_colours[index] = pixels[under == regions[points[index, 1], points[index, 0]]]
        return point_colours
