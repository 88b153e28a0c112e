"""Hamamatsu z-stacks: one NDPI file, or an NDPIS index of one file for each fluorescence channel."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, Size
from raypath.slides.readers.base import RGB, Contents, Patch
from raypath.slides.readers.companions import files_named_in
from raypath.slides.readers.decoding import MAX_REDUCTION
from raypath.slides.readers.ndpi_layers import Layer, read_directories, read_layers
from raypath.slides.readers.stored_tiles import BLOCK_SIDE, MAX_CELL_PX, assemble_cells

_GREEN_FROM_NM, _RED_FROM_NM = 490, 580


class NdpiReader:
    """Reads every focal plane. OpenSlide would give only the one at depth 0."""

    name = "ndpi"
    scene_count = 1
    block_side = BLOCK_SIDE
    max_cell_px = MAX_CELL_PX

    def __init__(self, path: str) -> None:
        with ExitStack() as files:
            stacks = [_by_size_and_depth(read_layers(files.enter_context(file.open("rb")))) for file in _files(path)]
            base_px = max(size_px for size_px, _ in stacks[0])
            depths_um = sorted({depth_um for stack in stacks for _, depth_um in stack})
            sizes_px = [
                size_px
                for size_px in sorted({size_px for stack in stacks for size_px, _ in stack}, reverse=True)
                if all((size_px, z) in stack and stack[size_px, z].is_readable for stack in stacks for z in depths_um)
            ]
            if base_px not in sizes_px:
                raise SourceError(
                    "its planes or channels differ in size or depth, or lack the index of their restart markers. "
                    "Convert it to an OME-TIFF."
                )
            self._layers = [[[stack[size_px, z] for stack in stacks] for z in depths_um] for size_px in sizes_px]
            self.contents = _contents([layer.fluorescence_filter for layer in self._layers[0][0]], tuple(depths_um))
            self._files = files.pop_all()
        self.levels = [Level.of(size_px, base_px) for size_px in sizes_px]
        self.bounds_px: Box = (0, 0, *base_px)
        self.mpp_xy = self._layers[0][0][0].mpp_xy

    def icc_profile(self) -> bytes | None:
        return None

    def close(self) -> None:
        self._files.close()

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        """Yields each square of the grid, or None if it is damaged. As in `Reader.read`, it may be partly shrunk."""
        layers = self._layers[grid.level_index][plane]
        reduction = math.gcd(shrink, *layers[0].tile_px, MAX_REDUCTION)
        return assemble_cells(grid, cells, layers[0].tile_px, reduction, partial(self._tile, layers, reduction))

    def _tile(self, layers: list[Layer], reduction: int, column: int, row: int) -> Patch | None:
        width_px, height_px = layers[0].tile_px
        shape = (height_px // reduction, width_px // reduction)
        if column * width_px >= layers[0].size_px[0] or row * height_px >= layers[0].size_px[1]:
            return Patch(self.contents.blank(*shape), np.ones(shape, bool))
        try:
            parts = [layer.tile(column, row, reduction)[..., _bands(layer)] for layer in layers]
            return Patch(np.dstack(parts) if len(parts) > 1 else parts[0], np.zeros(shape, bool))
        except ValueError:
            return None


def _files(path: str) -> list[Path]:
    """Returns the NDPI files that an NDPIS index lists, or else the file itself."""
    files = files_named_in(Path(path)) if path.lower().endswith(".ndpis") else [Path(path)]
    if not files:
        raise ValueError("it lists no NDPI file")
    if missing := [file.name for file in files if not file.is_file()]:
        raise SourceError(f"it lists {', '.join(missing)}, which must be in the same folder. Copy every channel.")
    return files


def _by_size_and_depth(layers: Iterator[Layer]) -> dict[tuple[Size, float], Layer]:
    stack: dict[tuple[Size, float], Layer] = {}
    for layer in layers:
        if stack.setdefault((layer.size_px, layer.depth_um), layer) is not layer:
            raise SourceError("it holds several images at one depth. Export each scene or channel to its own file.")
    return stack


def ndpi_contents(path: str) -> Contents:
    """What one NDPI file holds, from its tags alone."""
    with Path(path).open("rb") as file:
        directories = list(read_directories(file))
        return _contents([directories[0].fluorescence_filter], tuple(sorted({tags.depth_um for tags in directories})))


def _contents(filters: list[str], depths_um: tuple[float, ...]) -> Contents:
    """Returns the channels and planes of NDPI files. `filters` has each file's fluorescence filter."""
    names = [(name,) if name else RGB for name in filters]
    return Contents(sum(names, ()), filters == [""], planes=len(depths_um), planes_um=depths_um)


def _bands(layer: Layer) -> slice:
    """Returns the RGB bands that hold a layer's data. Fluorescence is in the band of its emission wavelength."""
    if not layer.fluorescence_filter:
        return slice(None)
    if layer.wavelength_nm >= _RED_FROM_NM:
        return slice(0, 1)
    if layer.wavelength_nm >= _GREEN_FROM_NM:
        return slice(1, 2)
    return slice(2, 3)
