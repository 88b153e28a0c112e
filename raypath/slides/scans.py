"""Any box of any focal plane of a scan, slide or picture, at any whole-number shrink and in bounded memory."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from os import PathLike
from typing import Self

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, Size, cells_between, window
from raypath.slides.opening import checked_mpp, is_plausible, opened, scan_backend
from raypath.slides.reader import Choice, Reader
from raypath.slides.resampling import average_between, shrink_whole

_MAX_ASPECT = 1.01
_MAX_DIRECT_SHRINK = 1024  # The square under one new pixel is read at once.
_CUT_PIECE_PX = 512


@dataclass(frozen=True)
class Scan:
    """One open scene, for one thread at a time. Its top left is (0, 0), wherever the stage was."""

    backend: Reader
    mpp: float | None

    @property
    def size_px(self) -> Size:
        return self.backend.levels[0].size_px

    @property
    def channels(self) -> tuple[str, ...]:
        return self.backend.contents.channels

    @property
    def is_brightfield(self) -> bool:
        return self.backend.contents.is_brightfield

    @property
    def dtype(self) -> np.dtype:
        return self.backend.contents.dtype

    @property
    def bit_depth(self) -> int:
        return self.backend.contents.bit_depth

    @property
    def planes(self) -> int:
        return self.backend.contents.planes

    @property
    def planes_um(self) -> tuple[float, ...] | None:
        return self.backend.contents.planes_um

    def read(self, box: Box, plane: int, shrink: int = 1) -> np.ndarray:
        """The area average of a level-0 box, as (height / shrink, width / shrink, channels).

        What is unscanned or outside the scan is white in brightfield, and otherwise 0. Damage raises SourceError.
        """
        if shrink < 1 or any(value % shrink for value in box) or min(box[2:]) < 0:
            raise ValueError(f"the box {box} must be in multiples of the shrink, {shrink}, with no negative side")
        if plane not in range(self.planes):
            raise ValueError(f"there is no plane {plane} among {self.planes}")
        shrink = int(shrink)
        x, y, width, height = (int(value) // shrink for value in box)
        index = max(index for index, level in enumerate(self.backend.levels) if index == 0 or _serves(level, shrink))
        level = self.backend.levels[index]
        if _divides(level, shrink) and (factor := shrink // int(level.downsample[0])) <= _MAX_DIRECT_SHRINK:
            return self._read_level(index, (x, y, width, height), plane, factor)
        return self._read_across_pixels(index, (x, y, width, height), plane, shrink)

    def overview(self, plane: int, shrink: int) -> np.ndarray:
        """The whole plane. Its last row and column may overhang."""
        width_px, height_px = (-(-side_px // shrink) * shrink for side_px in self.size_px)
        return self.read((0, 0, width_px, height_px), plane, shrink)

    def _read_level(self, index: int, box: Box, plane: int, factor: int) -> np.ndarray:
        """A box of the picture that a level makes when shrunk by `factor`."""
        pixels = self.backend.contents.blank(box[3], box[2])
        # A decoder that shrinks would average a tile's padding into the pixels that straddle the level's edges.
        # So those are read apart, in full.
        spans = [
            pairwise(np.clip([0, side_px // factor, -(-side_px // factor)], start, start + length).tolist())
            for start, length, side_px in zip(box[:2], box[2:], self.backend.levels[index].size_px, strict=True)
        ]
        for part, ((left, right), (top, bottom)) in enumerate(product(*spans)):
            if left < right and top < bottom:
                inner = (left, top, right - left, bottom - top)
                self._fill(pixels[window(box, inner)], index, inner, plane, factor, may_reduce=part == 0)
        return pixels

    def _fill(self, pixels: np.ndarray, index: int, box: Box, plane: int, factor: int, *, may_reduce: bool) -> None:
        level, background = self.backend.levels[index], self.backend.contents.background
        counts = [
            -(-side // max(1, most_px // factor))
            for side, most_px in zip(box[2:], self.backend.max_cell_px, strict=True)
        ]
        width, height = -(-box[2] // counts[0]), -(-box[3] // counts[1])
        grid = Grid(index, level, (width * factor, height * factor), (box[0] * factor, box[1] * factor))
        cells = cells_between((0, 0), counts)
        patches = self.backend.read(grid, cells, factor if may_reduce else 1, plane=plane)
        for (column, row), patch in zip(cells.tolist(), patches, strict=True):
            x, y = grid.level_box(column, row)[:2]
            if patch is None:
                near = f"({x * level.downsample[0]:.0f}, {y * level.downsample[1]:.0f})"
                raise SourceError(f"its data is damaged in plane {plane}, beyond {near}. Copy or export it again.")
            piece = np.require(patch.pixels, requirements="W")
            if patch.unscanned.any():
                piece[patch.unscanned] = background
            if not may_reduce:
                piece[max(level.size_px[1] - y, 0) :] = piece[:, max(level.size_px[0] - x, 0) :] = background
            target = pixels[row * height : (row + 1) * height, column * width : (column + 1) * width]
            target[:] = shrink_whole(piece, len(piece) // height)[: len(target), : target.shape[1]]

    def _read_across_pixels(self, index: int, box: Box, plane: int, shrink: int) -> np.ndarray:
        """The same from a level whose pixels the new ones cut through: shrunk by a power of two, then by the rest."""
        level = self.backend.levels[index]
        factor = min(2 ** max(0, int(math.log2(shrink / max(level.downsample))) - 1), _MAX_DIRECT_SHRINK)
        pixels = self.backend.contents.blank(box[3], box[2])
        for top, left in product(range(0, box[3], _CUT_PIECE_PX), range(0, box[2], _CUT_PIECE_PX)):
            target = pixels[top : top + _CUT_PIECE_PX, left : left + _CUT_PIECE_PX]
            x_edges, y_edges = (
                ((start + np.arange(count + 1)) * shrink - level.corner_px[axis]) / (level.downsample[axis] * factor)
                for axis, (start, count) in enumerate([(box[0] + left, target.shape[1]), (box[1] + top, len(target))])
            )
            x, y = math.floor(x_edges[0]), math.floor(y_edges[0])
            finer = self._read_level(
                index, (x, y, math.ceil(x_edges[-1]) - x, math.ceil(y_edges[-1]) - y), plane, factor
            )
            target[:] = average_between(finer, x_edges - x, y_edges - y)
        return pixels

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_scan(
    path: str | PathLike[str], mpp: float | None = None, scene: int | None = None, time: int | None = None
) -> Scan:
    """Opens a local file. `mpp` overrides its header; `scene` and `time` count from 0.

    Raises:
        SourceError: The file is unreadable, its pixels are not square, or it has several scenes or time points and
            none was chosen.
    """
    with opened(str(path), lambda path: scan_backend(path, Choice(scene, time))) as backend:
        return Scan(backend, _square_mpp(backend.mpp_xy) if mpp is None else checked_mpp(mpp))


def _square_mpp(stated: tuple[float, float] | None) -> float | None:
    if stated is None or not all(map(is_plausible, stated)):
        return None
    if max(stated) > _MAX_ASPECT * min(stated):
        raise SourceError(
            f"its pixels are not square: {stated[0]:.4g} by {stated[1]:.4g} µm. "
            "Resample it to square pixels, or give its mpp if the header is wrong."
        )
    return math.sqrt(stated[0] * stated[1])


def _divides(level: Level, shrink: int) -> bool:
    factor = level.downsample[0]
    return level.downsample == (int(factor),) * 2 and shrink % factor == 0 and level.corner_px == (0, 0)


def _serves(level: Level, shrink: int) -> bool:
    """Cutting through a level's pixels blurs, unless they are much smaller than the new ones."""
    return _divides(level, shrink) or 2 * max(level.downsample) <= shrink
