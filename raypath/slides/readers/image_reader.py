"""Reads pictures that are not tiled. A small picture is held in memory, and a large picture is copied to disk."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

import numpy as np

from raypath.slides.coordinates import Box, Grid, Level, window
from raypath.slides.readers.base import Contents, Patch, Reader, all_scanned
from raypath.slides.readers.pictures import (
    Picture,
    picture_contents,
    picture_mpp,
    picture_profile,
    write_raw,
)
from raypath.slides.readers.places import Place
from raypath.slides.readers.raw_copies import MAX_PIXELS_IN_MEMORY, RawCopy
from raypath.slides.readers.stored_tiles import BLOCK_SIDE, MAX_CELL_PX
from raypath.slides.readers.transparency import flatten
from raypath.slides.regions import read_region

_MIN_BAND_ROWS = 64


@dataclass
class ImageReader:
    """Reads one plane with no pyramid."""

    pixels: np.ndarray | RawCopy  # (height, width, samples); a sample after the channels is alpha
    contents: Contents
    mpp_xy: tuple[float, float] | None
    profile: bytes | None
    scene_count: int = 1
    held: ExitStack = field(default_factory=ExitStack)  # what is closed with it

    def __post_init__(self) -> None:
        self.name = "image"
        self.block_side, self.max_cell_px = BLOCK_SIDE, MAX_CELL_PX
        height_px, width_px, _ = self.pixels.shape
        self.levels = [Level((width_px, height_px), (1, 1))]
        self.bounds_px: Box = (0, 0, width_px, height_px)
        if isinstance(self.pixels, RawCopy):
            self.held.callback(self.pixels.close)

    def icc_profile(self) -> bytes | None:
        return self.profile

    def close(self) -> None:
        self.held.close()

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        for cell in cells.tolist():
            box = grid.level_box(*cell)
            inside = self.pixels[window(self.bounds_px, box)]
            overhang = [(0, box[3] - inside.shape[0]), (0, box[2] - inside.shape[1]), (0, 0)]
            pixels = np.pad(inside, overhang, constant_values=self.contents.background)
            has_alpha = pixels.shape[2] > len(self.contents.channels)
            yield flatten(pixels, self.contents) if has_alpha else Patch(pixels, all_scanned(pixels.shape[:2]))


def picture_reader(place: Place, picture: Picture, page: int = 0) -> ImageReader:
    """Reads a libvips image of the file at `place`."""
    contents = picture_contents(picture)
    shape = (picture.height, picture.width, picture.bands)
    pixels: np.ndarray | RawCopy
    if picture.width * picture.height > MAX_PIXELS_IN_MEMORY:
        pixels = RawCopy(place, page, shape, contents.dtype, partial(write_raw, picture))
    else:
        pixels = picture.numpy().reshape(shape)
    return ImageReader(pixels, contents, picture_mpp(picture), picture_profile(picture))


def copy_of_strips(place: Place, page: int, strips: Reader, rows_per_strip: int) -> ImageReader:
    """Returns a reader of an uncompressed copy of `strips`, which it closes when it is closed.

    This is for files that libvips cannot decode, or would misread.
    """
    width_px, height_px = strips.levels[0].size_px
    band_rows = -(-_MIN_BAND_ROWS // rows_per_strip) * rows_per_strip
    strips.max_cell_px = (width_px, band_rows)

    def write(file: BinaryIO) -> None:
        for top in range(0, height_px, band_rows):
            file.write(read_region(strips, 0, 1, (0, top, width_px, min(band_rows, height_px - top))).data)

    contents = strips.contents
    pixels = RawCopy(place, page, (height_px, width_px, len(contents.channels)), contents.dtype, write)
    reader = ImageReader(pixels, contents, strips.mpp_xy, strips.icc_profile(), strips.scene_count)
    reader.held.callback(strips.close)
    return reader
