"""Reads the formats that have no other reader through OpenSlide, a square of neighbouring cells at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import openslide
from PIL import Image

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, level_zero_point, window
from raypath.slides.readers.base import ONE_PLANE_ONLY, Contents, Patch

_MAX_READ_SIDE_PX = 1024
_PLANE_COUNTS = ("dicom.TotalPixelMatrixFocalPlanes", "dicom.NumberOfOpticalPaths", "hamamatsu.NoLayers")
_ILLUMINATIONS = (
    "mirax.GENERAL.SLIDE_TYPE",
    "dicom.OpticalPathSequence[0].IlluminationTypeCodeSequence[0].CodeMeaning",
)


class OpenSlideReader:
    """Reads whatever OpenSlide opens."""

    name = "openslide"
    scene_count = 1
    block_side = 16  # So many tiles of 256 px end where its squares do.
    contents = Contents()
    max_cell_px = (_MAX_READ_SIDE_PX, _MAX_READ_SIDE_PX)

    def __init__(self, path: str) -> None:
        self._path = path
        self._handle = openslide.OpenSlide(path)
        properties = dict(self._handle.properties)
        _require_one_brightfield_plane(properties)
        size_px = self._handle.dimensions
        self.levels = [Level.of(level_px, size_px) for level_px in self._handle.level_dimensions]
        x, y, width, height = (
            int(properties.get(f"openslide.bounds-{key}", whole))
            for key, whole in zip(("x", "y", "width", "height"), (0, 0, *size_px), strict=True)
        )
        self.bounds_px: Box = (x, y, width, height)
        mpp_x, mpp_y = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
        self.mpp_xy = (float(mpp_x), float(mpp_y)) if mpp_x and mpp_y else None
        self._background = "#" + properties.get("openslide.background-color", "FFFFFF")

    def icc_profile(self) -> bytes | None:
        profile = self._handle.color_profile
        return profile.tobytes() if profile else None

    def close(self) -> None:
        self._handle.close()

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        # OpenSlide interpolates a level by where a read starts, so squares are fixed on the slide, not fitted to cells.
        side = max(1, _MAX_READ_SIDE_PX // max(grid.cell_px))
        squares = replace(grid, cell_px=(side * grid.cell_px[0], side * grid.cell_px[1]))
        square_boxes = [squares.level_box(*square) for square in (cells // side).tolist()]
        uses_left = Counter(square_boxes)
        loaded: dict[Box, Patch | None] = {}
        for cell, square_box in zip(cells.tolist(), square_boxes, strict=True):
            if square_box not in loaded:
                loaded[square_box] = self._region(grid.level_index, square_box)
            uses_left[square_box] -= 1
            square = loaded[square_box] if uses_left[square_box] else loaded.pop(square_box)
            if square is None:
                yield self._region(grid.level_index, grid.level_box(*cell))
            else:
                part = window(square_box, grid.level_box(*cell))
                yield Patch(square.pixels[part], square.unscanned[part])

    def _region(self, level_index: int, box: Box) -> Patch | None:
        """Reads a box of a level, or returns None if its data is damaged."""
        start = level_zero_point(box, self._handle.level_downsamples[level_index])
        try:
            region = self._handle.read_region(start, level_index, box[2:])
        except openslide.OpenSlideError:
            # After one error a handle fails every call.
            self._handle.close()
            self._handle = openslide.OpenSlide(self._path)
            return None
        flat = Image.new("RGB", region.size, self._background)
        flat.paste(region, mask=region)
        return Patch(np.asarray(flat), np.asarray(region.getchannel("A")) < 128)


def _require_one_brightfield_plane(properties: Mapping[str, str]) -> None:
    planes = max(int(properties.get(key, 1)) for key in _PLANE_COUNTS)
    if planes > 1:
        raise SourceError(f"it holds {planes} focal planes or channels. {ONE_PLANE_ONLY}")
    if any("fluorescen" in properties.get(key, "").lower() for key in _ILLUMINATIONS):
        raise SourceError(f"it is a fluorescence scan. {ONE_PLANE_ONLY}")
