"""Reads area averages of any part of a plane, from the cheapest level that keeps their position exact.

Boxes here count pixels of the shrunk picture, and may overhang it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, cells_between, window
from raypath.slides.readers.base import Reader
from raypath.slides.resampling import average_between, shrink_whole

_MAX_WHOLE_FACTOR = 1024  # The square under one new pixel is read at once.
_CUT_PIECE_PX = 512

_Piece = tuple[Box, np.ndarray]


def read_region(backend: Reader, plane: int, shrink: int, box: Box) -> np.ndarray:
    """Reads a box of a plane, shrunk by `shrink`, as (height, width, channels).

    Beyond the result, memory does not grow with the box.
    """
    # Cutting through a level's pixels blurs, unless they are much smaller than the new ones.
    index = max(
        index
        for index, level in enumerate(backend.levels)
        if _divides(level, shrink) or 2 * max(level.downsample) <= shrink
    )
    level = backend.levels[index]
    scale = shrink / max(level.downsample)
    if _divides(level, shrink) and scale <= _MAX_WHOLE_FACTOR:
        return _ShrunkLevel(backend, plane, index, int(scale)).read(box)
    # A power of two, so that a decoder can do most of the shrinking.
    finer = _ShrunkLevel(backend, plane, index, min(2 ** (int(math.log2(scale)) - 1), _MAX_WHOLE_FACTOR))
    return _joined(backend, box, _cut_pieces(finer, shrink, box))


@dataclass(frozen=True)
class _ShrunkLevel:
    """One plane of one level, shrunk by a whole number."""

    backend: Reader
    plane: int
    index: int
    factor: int

    @property
    def level(self) -> Level:
        return self.backend.levels[self.index]

    def read(self, box: Box) -> np.ndarray:
        # A decoder that shrinks would average a tile's padding into the pixels that straddle the level's edges.
        # So the last column and row are read apart from the rest, in full.
        spans = [
            pairwise(np.clip([0, side_px // self.factor, -(-side_px // self.factor)], start, start + length).tolist())
            for start, length, side_px in zip(box[:2], box[2:], self.level.size_px, strict=True)
        ]
        pieces = (
            piece
            for part, ((left, right), (top, bottom)) in enumerate(product(*spans))
            if left < right and top < bottom
            for piece in self._pieces((left, top, right - left, bottom - top), is_rim=part > 0)
        )
        return _joined(self.backend, box, pieces)

    def _pieces(self, box: Box, *, is_rim: bool) -> Iterator[_Piece]:
        """Reads a box in pieces that suit the reader. `is_rim` says that it lies across the level's edge."""
        factor, level, background = self.factor, self.level, self.backend.contents.background
        limits = [max(1, side_px // factor) for side_px in self.backend.max_cell_px]
        columns, rows = -(-box[2] // limits[0]), -(-box[3] // limits[1])
        width, height = -(-box[2] // columns), -(-box[3] // rows)
        grid = Grid(self.index, level, (width * factor, height * factor), (box[0] * factor, box[1] * factor))
        cells = cells_between((0, 0), (columns, rows))
        patches = self.backend.read(grid, cells, 1 if is_rim else factor, plane=self.plane)
        for cell, patch in zip(cells.tolist(), patches, strict=True):
            x, y = grid.level_box(*cell)[:2]
            if patch is None:
                corner = f"({x * level.downsample[0]:.0f}, {y * level.downsample[1]:.0f})"
                raise SourceError(f"its data is damaged in plane {self.plane}, past {corner}. Copy or export it again.")
            pixels = np.require(patch.pixels, requirements="W")
            if patch.unscanned.any():
                pixels[patch.unscanned] = background
            if is_rim:
                pixels[max(level.size_px[1] - y, 0) :] = pixels[:, max(level.size_px[0] - x, 0) :] = background
            pixels = shrink_whole(pixels, len(pixels) // height)[window((x // factor, y // factor, width, height), box)]
            yield (x // factor, y // factor, pixels.shape[1], len(pixels)), pixels


def _cut_pieces(finer: _ShrunkLevel, shrink: int, box: Box) -> Iterator[_Piece]:
    """Reads a box in pieces, where the edges of the new pixels cut through the level's pixels."""
    left, top, width, height = box
    for y, x in product(range(top, top + height, _CUT_PIECE_PX), range(left, left + width, _CUT_PIECE_PX)):
        piece = (x, y, min(_CUT_PIECE_PX, left + width - x), min(_CUT_PIECE_PX, top + height - y))
        x_edges, y_edges = (
            ((piece[axis] + np.arange(piece[axis + 2] + 1)) * shrink - finer.level.corner_px[axis])
            / (finer.level.downsample[axis] * finer.factor)
            for axis in (0, 1)
        )
        first_x, first_y = math.floor(x_edges[0]), math.floor(y_edges[0])
        pixels = finer.read((first_x, first_y, math.ceil(x_edges[-1]) - first_x, math.ceil(y_edges[-1]) - first_y))
        yield piece, average_between(pixels, x_edges - first_x, y_edges - first_y)


def _joined(backend: Reader, box: Box, pieces: Iterable[_Piece]) -> np.ndarray:
    """Puts pieces together on the background. Usually there is just one piece, which is then not copied."""
    whole = None
    for piece_box, pixels in pieces:
        if piece_box == box:
            return np.ascontiguousarray(pixels)
        whole = backend.contents.blank(box[3], box[2]) if whole is None else whole
        whole[window(box, piece_box)] = pixels
    return backend.contents.blank(box[3], box[2]) if whole is None else whole


def _divides(level: Level, shrink: int) -> bool:
    """Whether each pixel of the shrunk picture covers a whole number of the level's pixels."""
    factor = level.downsample[0]
    return level.downsample == (int(factor),) * 2 and shrink % factor == 0 and level.corner_px == (0, 0)
