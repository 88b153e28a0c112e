"""Puts cells together from the tiles in which a file stores its pixels."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from raypath.slides.coordinates import Box, Grid, Size, overlapping_cells, window
from raypath.slides.reader import Patch

MAX_STORED_TILE_PX = 8192
MAX_CELL_PX = (2560, 2560)


def assemble_cells(
    grid: Grid, cells: np.ndarray, stored_px: Size, reduction: int, decode: Callable[[int, int], Patch | None]
) -> Iterator[Patch | None]:
    """Yields each cell, shrunk by `reduction` as are the tiles that `decode` gives for a column and row."""
    stored = Grid(grid.level_index, grid.level, stored_px)
    boxes = [grid.level_box(*cell) for cell in cells.tolist()]
    needs = [overlapping_cells(box, stored_px) for box in boxes]
    # A stored tile is decoded for the first cell that needs it, and forgotten after the last.
    uses_left = Counter(key for keys in needs for key in keys)
    decoded: dict[tuple[int, int], Patch | None] = {}
    for box, keys in zip(boxes, needs, strict=True):
        pieces = {}
        for key in keys:
            if key not in decoded:
                decoded[key] = decode(*key)
            uses_left[key] -= 1
            pieces[stored.level_box(*key)] = decoded[key] if uses_left[key] else decoded.pop(key)
        yield _assemble(box, pieces, reduction)


def _assemble(box: Box, pieces: dict[Box, Patch | None], reduction: int) -> Patch | None:
    first = next(iter(pieces.values()))
    if first is None:
        return None
    shape = (box[3] // reduction, box[2] // reduction)
    patch = Patch(np.empty((*shape, first.pixels.shape[2]), first.pixels.dtype), np.empty(shape, bool))
    for piece_box, piece in pieces.items():
        if piece is None:
            return None
        target, source = window(box, piece_box, reduction), window(piece_box, box, reduction)
        patch.pixels[target] = piece.pixels[source]
        patch.unscanned[target] = piece.unscanned[source]
    return patch
