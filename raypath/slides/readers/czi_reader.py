"""Reads Zeiss CZI through pylibCZIrw. Stage coordinates are used only here: outside, a scene starts at (0, 0)."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pylibCZIrw import czi

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level
from raypath.slides.readers.base import Choice, Patch
from raypath.slides.readers.czi_header import describe, scene_name, step_um

_CACHE_BYTES = 2**28  # of decoded tiles, since dozens of a slide's cells lie on each
_KNOWN_AXES = set("XYZCT")
_MIN_SHARE_ON_GRID = 0.9  # of the area of a level; tiles at its rim may be trimmed
# libCZI rounds the size of its picture down, so a zoom of exactly a third could lose a column.
_ZOOM_MARGIN = 1 + 1e-6


class CziReader:
    """Reads one scene at one time point. Where mosaic tiles overlap, libCZI puts the later one on top."""

    name = "czi"
    block_side = 16
    max_cell_px = (4096, 4096)

    def __init__(self, path: str, choice: Choice) -> None:
        self._file = czi.CziReader(
            path,
            cache_options=czi.CacheOptions(max_memory_usage=_CACHE_BYTES),
            reader_options=czi.ReaderOptions(enable_mask_awareness=True),
        )
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._read_header(choice)
            on_failure.pop_all()

    def _read_header(self, choice: Choice) -> None:
        """Chooses the scene and time point, and reads their size, channels and levels from the header."""
        header = ElementTree.fromstring(self._file.raw_metadata)
        sizes = {axis: stop - start for axis, (start, stop) in self._file.total_bounding_box.items()}
        if other_axes := [axis for axis, size in sizes.items() if size > 1 and axis not in _KNOWN_AXES]:
            raise SourceError(
                f"it has several views, phases or blocks (axis {', '.join(other_axes)}). Export one of them from ZEN."
            )
        scenes: list[tuple[int | None, czi.Rectangle]] = [
            *sorted(self._file.scenes_bounding_rectangle_no_pyramid.items())
        ]
        scenes = scenes or [(None, self._file.total_bounding_rectangle_no_pyramid)]
        summaries = [f"{scene_name(header, scene)} {box.w:,} × {box.h:,} px".strip() for scene, box in scenes]
        self._scene, self._stage_box = scenes[choice.scene_among(summaries)]
        self.scene_count = len(scenes)
        self._time = choice.time_among(sizes["T"])
        self._sizes = sizes
        # Scenes may differ in their number of planes.
        self._planes = [z for z in range(sizes["Z"]) if self._blocks(z, self._stage_box, limit=1)]
        self._pixel_types = list(self._file.pixel_types.values())
        self.contents = describe(header, self._pixel_types, self._planes)
        self.bounds_px: Box = (0, 0, self._stage_box.w, self._stage_box.h)
        self.levels = [Level(self.bounds_px[2:], (1, 1)), *self._pyramid()]
        x_um, y_um = step_um(header, "X"), step_um(header, "Y")
        self.mpp_xy = (x_um, y_um) if x_um and y_um else None

    def icc_profile(self) -> bytes | None:
        return None

    def close(self) -> None:
        self._file.close()

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        factor = int(grid.level.downsample[0])
        left, top = self._stage_box.x + grid.level.corner_px[0], self._stage_box.y + grid.level.corner_px[1]
        for cell in cells.tolist():
            x, y, width, height = (factor * value for value in grid.level_box(*cell))
            try:
                yield self._region(self._planes[plane], (left + x, top + y, width, height), factor)
            except RuntimeError:
                yield None

    def _region(self, z: int, stage_box: Box, factor: int) -> Patch:
        left, top, width, height = stage_box
        pixels = np.empty((height // factor, width // factor, len(self.contents.channels)), self.contents.dtype)
        filled = 0
        background = (float(self.contents.is_brightfield),) * 3
        for channel, pixel_type in enumerate(self._pixel_types):
            where = {"Z": z, "C": channel, "T": self._time}
            part = self._file.read(stage_box, where, self._scene, min(1, _ZOOM_MARGIN / factor), pixel_type, background)
            for band in reversed(range(part.shape[2])):  # Colour is stored as BGR.
                pixels[..., filled] = part[..., band]
                filled += 1
        unscanned = np.ones(pixels.shape[:2], bool)
        for (x, y, w, h), _ in self._blocks(z, stage_box):
            rows = slice(max(y - top, 0) // factor, -((top - y - h) // factor))
            unscanned[rows, max(x - left, 0) // factor : -((left - x - w) // factor)] = False
        return Patch(pixels, unscanned)

    def _blocks(
        self, z: int, stage_box: Box, *, channel: int | None = None, with_pyramid: bool = False, limit: int = 0
    ) -> list[tuple[Box, int]]:
        """The stage box and shrink factor of the scene's stored tiles that touch a box."""
        blocks = []

        def collect(_: int, block: Any) -> bool:
            if block.coordinate.to_dict().get("S", self._scene) == self._scene:
                box, stored = block.logicalRect, block.physicalSize
                blocks.append(((box.x, box.y, box.w, box.h), round(max(box.w, box.h) / max(stored.w, stored.h))))
            return limit == 0 or len(blocks) < limit  # libCZI stops at False.

        where = {"Z": z, "T": self._time, "C": channel}
        plane = {axis: index for axis, index in where.items() if index is not None and self._sizes[axis] > 1}
        self._file.enumerate_subblocks_subset(collect, plane or None, stage_box, only_layer0=not with_pyramid)
        return blocks

    def _pyramid(self) -> Iterator[Level]:
        """Yields the smaller levels. Each has a pixel grid that seldom starts at the scene's corner."""
        left, top, width, height = self._stage_box
        corners: defaultdict[int, Counter[tuple[int, int]]] = defaultdict(Counter)
        for (x, y, w, h), factor in self._blocks(self._planes[0], self._stage_box, channel=0, with_pyramid=True):
            if factor > 1:
                corners[factor][-((left - x) % factor), -((top - y) % factor)] += w * h
        for factor, areas in sorted(corners.items()):
            [((x, y), area)] = areas.most_common(1)
            if area >= _MIN_SHARE_ON_GRID * areas.total():
                yield Level((-((x - width) // factor), -((y - height) // factor)), (factor, factor), (x, y))
