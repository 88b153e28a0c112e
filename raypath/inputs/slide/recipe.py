"""`kind: slide`. What a cohort lists as slides, and what shapes their bags."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

from raypath.encoders.catalogue import ENCODING_VERSION
from raypath.encoders.spec import Encoder
from raypath.errors import InputError
from raypath.inputs.base import BagRequest, Failure, FileRecipe, Source, Workload
from raypath.inputs.executor import Executor
from raypath.inputs.slide.bags import EncoderRequest, make_slide_bags, tiling_key
from raypath.inputs.slide.identities import identities_of
from raypath.inputs.slide.scenes import map_scenes
from raypath.slides.drawn_regions import is_drawing, read_regions
from raypath.slides.names import slide_name
from raypath.slides.opening import Slide
from raypath.slides.readers.places import NeedsCopyError
from raypath.storage.bags import Manifest, StoredBag
from raypath.storage.ranges import Identity
from raypath.study.input_settings import SlideInput
from raypath.tables.table import Table

# ResNet-18 in fp32 on one core, and its float16 features with a box each.
_TILES_PER_CORE_SECOND = 15
_BYTES_PER_TILE = 512 * 2 + 32
# JPEG tiles of tissue at 20×. A finer scan has fewer mm² in as many bytes.
_FILE_BYTES_PER_MM2 = 600_000


class SlideRecipe(FileRecipe, frozen=True):
    """Slides to bags of tile features."""

    settings: SlideInput
    encoder: Encoder

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        mpp_column, mask_column = self.settings.mpp_column or table.find("mpp"), self.settings.mask_column
        paths = table.paths(self.settings.column)
        mpps = table.numbers(mpp_column) if mpp_column else [math.nan] * len(paths)
        masks = table.paths(mask_column) if mask_column else [""] * len(paths)
        _refuse_namesakes(table, paths)
        return [
            Source(patient, path, None if math.isnan(mpp) else mpp, mask or None) if path else None
            for patient, path, mpp, mask in zip(patients, paths, mpps, masks, strict=True)
        ]

    def as_trained(self, trained: Self) -> Self:
        return self._with_defaults_of(trained, "tissue", "min_focus", "edge_threshold", "scenes")

    def identities(self, source: Source) -> list[Identity]:
        return identities_of(source)

    def cache_key(self) -> list:
        encoding = [ENCODING_VERSION, self.encoder.revision, self.settings.precision, *self.encoder.tile_cache_key()]
        return [tiling_key(self.settings), *encoding]

    def accepts(self, manifest: Manifest) -> bool:
        return manifest.details["corrupt_share"] <= self.settings.max_corrupt

    def inspect(self, source: Source) -> Workload:
        def count_tiles(slide: Slide) -> int:
            if source.mask and is_drawing(source.mask):
                read_regions(source.mask, slide.bounds_px, self.settings.mask_origin)
            return math.prod(slide.grid(self.settings).shape)

        try:
            tiles = sum(map_scenes(count_tiles, source, self.settings, headers_only=True))
        except NeedsCopyError as unread:
            tile_mm2 = (self.settings.tile * self.settings.mpp / 1000) ** 2
            tiles = math.ceil(sum(size_bytes for _, size_bytes, _ in unread.parts) / _FILE_BYTES_PER_MM2 / tile_mm2)
        return Workload(tiles=tiles, core_seconds=tiles / _TILES_PER_CORE_SECOND, disk_bytes=tiles * _BYTES_PER_TILE)

    def make(self, name: str, requests: Sequence[BagRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
        return make_slide_bags(name, [EncoderRequest(self.settings, self.encoder, requests)], executor)


def _refuse_namesakes(table: Table, paths: list[str]) -> None:
    """Two files of one name in one folder are nearly always one slide in two formats."""
    first: dict[tuple[str, str], str] = {}
    problems = [
        f"{table.at(row)}: {path} and {other} are both the slide '{slide_name(path)}'. List one, or rename one."
        for row, path in enumerate(paths)
        if path and (other := first.setdefault((path.rpartition("/")[0], slide_name(path)), path)) != path
    ]
    if problems:
        raise InputError(*problems)
