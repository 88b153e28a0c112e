"""Cuts an aligned, focused pair of patches around each nucleus, a region at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from raypath.cytology.focus import best_focus
from raypath.cytology.views import Sheet, View, transform_points
from raypath.storage.cells import CELLS_PER_FILE
from raypath.storage.files import Arrays

# Part of stored cells' key: raise it when the same settings would cut other pixels.
CUTTING_VERSION = 1
_PATCHES_PER_REGION_SIDE = 8
_MAX_CELLS_PER_REGION = 128
_MAX_REGIONS_PER_FILE = 64


def corners_of(nuclei: np.ndarray, brightfield: View, side_px: int) -> np.ndarray:
    """Returns the top left corner, on the grid, of the patch centred on each level-0 point."""
    on_grid = (nuclei - brightfield.matrix[:, 2]) / brightfield.matrix[0, 0]
    return np.rint(on_grid - (side_px - 1) / 2)


def plan_files(nuclei: np.ndarray, patch_px: float) -> list[list[np.ndarray]]:
    """Groups nuclei into regions that are read at once, and neighbouring regions into files."""
    columns, rows = (nuclei // (_PATCHES_PER_REGION_SIDE * patch_px)).astype(int).T
    winding = np.where(rows % 2, -columns, columns)  # so that each region adjoins the last
    order = np.lexsort((*nuclei.T, winding, rows))
    starts = np.flatnonzero(np.diff(rows[order]) | np.diff(columns[order])) + 1
    planned: list[list[np.ndarray]] = []
    if not len(nuclei):
        return planned
    for square in np.split(nuclei[order], starts):
        for region in np.array_split(square, math.ceil(len(square) / _MAX_CELLS_PER_REGION)):
            last_file = planned[-1] if planned else []
            if 0 < len(last_file) < _MAX_REGIONS_PER_FILE and sum(map(len, last_file)) + len(region) <= CELLS_PER_FILE:
                last_file.append(region)
            else:
                planned.append([region])
    return planned


def load_region(
    brightfield: View, fluorescence: View, nuclei: np.ndarray, side_px: int
) -> tuple[np.ndarray, np.ndarray, Sheet]:
    """Reads what aligning a region needs: its cells' corners, brightfield patches and fluorescence.

    Both modalities are read from their middle plane.
    """
    corners = corners_of(nuclei, brightfield, side_px)
    patches = brightfield.load(brightfield.middle, corners, side_px).cut(corners, side_px)
    # A guess may be a patch's side off, and the search looks around that.
    return corners, patches, fluorescence.load(fluorescence.middle, corners - 1.25 * side_px, int(3.5 * side_px))


def cut_cells(
    brightfield: View, fluorescence: View, regions: Sequence[np.ndarray], side_px: int, device: str = "cpu"
) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yields each region's pixels (cells, side, side, channels), brightfield first, and their records."""
    from raypath.cytology.refinement import Refiner, Region  # imports torch, which planning can do without

    refine = Refiner()
    for nuclei in regions:
        corners, middle_patches, sheet = load_region(brightfield, fluorescence, nuclei, side_px)
        region = Region(corners, middle_patches, sheet, device)
        best, matched = refine(region)
        shifted = corners + best.shifts
        focused_brightfield = best_focus(_in_each_plane(brightfield, corners, middle_patches))
        focused_fluorescence = best_focus(_in_each_plane(fluorescence, shifted, sheet.cut(shifted, side_px)))
        to_centre = (side_px - 1) / 2
        yield (
            np.concatenate([focused_brightfield.pixels, focused_fluorescence.pixels], axis=3),
            {
                "position": transform_points(brightfield.matrix, corners + to_centre),
                "fluorescence_position": transform_points(fluorescence.matrix, shifted + to_centre),
                "shift": best.shifts.astype(np.float32),
                "planes": np.column_stack([focused_brightfield.planes, focused_fluorescence.planes]),
                "focus": np.column_stack([focused_brightfield.scores, focused_fluorescence.scores]),
                "information": best.scores,
                "sharpness": best.sharpness,
                "tear": region.seam_scores(focused_brightfield.pixels, focused_fluorescence.pixels),
                "matched": matched,
                "inside": brightfield.holds(corners, side_px)
                & fluorescence.holds(shifted, side_px)
                & sheet.covers(shifted, side_px),
            },
        )


def _in_each_plane(view: View, corners: np.ndarray, middle: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the cells' patches from each focal plane. `middle` holds the middle plane's, already read."""
    side_px = middle.shape[1]
    for plane in range(view.scan.planes):
        yield middle if plane == view.middle else view.load(plane, corners, side_px).cut(corners, side_px)
