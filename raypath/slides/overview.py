"""Reads a small picture of the whole slide, in bounded memory whatever its pyramid."""

from dataclasses import dataclass

import cv2
import numpy as np

from raypath.slides.coordinates import Grid, Size, coarsest_level, fit_within, window
from raypath.slides.opening import Slide

_MAX_SIDE_PX = 2048
_FINEST_MPP = 2.0
_READ_SIDE_PX = 512


@dataclass(frozen=True)
class Overview:
    """Pictures of one size, each covering the whole slide."""

    pixels: np.ndarray  # uint8 (h, w, 3)
    unscanned: np.ndarray  # bool (h, w)
    damaged: np.ndarray  # bool (h, w)


def read_overview(slide: Slide, max_side_px: int = _MAX_SIDE_PX, finest_mpp: float = _FINEST_MPP) -> Overview:
    """Reads the smallest level that is detailed enough, shrinking each piece as it comes."""
    size_px = fit_within(slide.size_px, min(max_side_px, max(slide.size_px) * slide.mpp / finest_mpp))
    index = coarsest_level(slide.backend.levels, max(slide.size_px) / max(size_px))
    level = slide.backend.levels[index]
    # A power of two, so that a decoder can do most of the shrinking.
    shrink = 2 ** max(0, int(np.log2(max(level.size_px) / max(size_px))))
    grid = Grid(index, level, (max(_READ_SIDE_PX, shrink),) * 2)
    piece_px = (grid.cell_px[0] // shrink,) * 2

    width_px, height_px = (max(1, round(side_px / shrink)) for side_px in level.size_px)
    whole = (0, 0, width_px * shrink, height_px * shrink)
    pixels = np.full((height_px, width_px, 3), 255, np.uint8)
    unscanned, damaged = np.zeros((2, height_px, width_px), bool)
    cells = grid.covering_cells()
    for cell, patch in zip(cells.tolist(), slide.backend.read(grid, cells, shrink, draft=True), strict=True):
        box = grid.level_box(*cell)
        target, source = window(whole, box, shrink), window(box, whole, shrink)
        if patch is None:
            damaged[target] = True
        else:
            pixels[target] = cv2.resize(patch.pixels, piece_px, interpolation=cv2.INTER_AREA)[source]
            unscanned[target] = resize_mask(patch.unscanned, piece_px)[source]
    return Overview(
        cv2.resize(pixels, size_px, interpolation=cv2.INTER_AREA),
        resize_mask(unscanned, size_px),
        resize_mask(damaged, size_px, min_share=0),
    )


def resize_mask(mask: np.ndarray, size_px: Size, min_share: float = 0.5) -> np.ndarray:
    """Marks each new pixel of which more than `min_share` was marked."""
    return cv2.resize(mask * np.uint8(255), size_px, interpolation=cv2.INTER_AREA) > 255 * min_share
